"""Sharded checkpoints: saving, choosing one to resume, and exporting from one."""
