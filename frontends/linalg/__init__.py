"""linalg on tensors as a front end: tables from its ops to NumPy code on the graph builder."""
