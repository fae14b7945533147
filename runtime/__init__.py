"""The three executors, and what native code needs to run."""
