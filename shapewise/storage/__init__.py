"""Reading arrays from files, and writing files whole."""
