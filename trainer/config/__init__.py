"""The typed config: its schema, the command line that sets it, and its checks. Nothing here imports torch."""
