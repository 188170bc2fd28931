"""Sharded checkpoints: their format, saving and reading them, and whether two runs are the same."""
