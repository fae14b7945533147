"""One file a kernel, all built on the microkernel in contract.py."""
