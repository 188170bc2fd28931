"""`trainer.shard`: the core, for a training loop that the user has written."""
