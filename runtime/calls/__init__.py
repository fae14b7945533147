"""From a verified module and the arrays of a call to a launch of compiled code."""
