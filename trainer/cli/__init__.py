"""The commands (train, sweep, plan, export, sample), `trainer.train`, and starting ranks."""

from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> int:
    from trainer.cli.arguments import run_command  # here, since a rank imports this package and needs no Hydra

    return run_command(arguments)
