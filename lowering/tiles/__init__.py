"""The one lowering from tiles to loops."""
