"""The product family."""
