"""sw-raise: spelled-out idioms become whole ops, whichever front end they came from."""
