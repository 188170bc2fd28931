"""The commands (train, sweep, plan, export, sample), `trainer.train`, and starting ranks."""

from trainer.cli.arguments import main

__all__ = ["main"]
