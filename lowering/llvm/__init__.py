"""The LLVM emitter for the loop level."""
