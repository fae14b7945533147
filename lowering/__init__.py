"""From tensor ops to loops, and from loops to LLVM."""
