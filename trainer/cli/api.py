"""Training from Python."""

from pathlib import Path

from trainer.cli.job import Job
from trainer.cli.launcher import start
from trainer.config import overrides
from trainer.config.compose import compose
from trainer.errors import EXIT_BAD_INPUT, InputError, RunError


def train(*settings: str, config_dir: str | Path | None = None) -> Path:
    """Does what `python -m trainer *settings` does, and returns the run folder.

    Raises InputError for a bad config or input, and RunError if the run fails or is stopped by a signal.
    """
    parsed = [overrides.parse(setting) for setting in settings]
    config = compose(parsed, [Path(config_dir)] if config_dir else [])
    if status := start(Job(config, given=overrides.keys_of(parsed))):
        kind = InputError if status == EXIT_BAD_INPUT else RunError
        raise kind(f"The run in {config.output_dir} ended with status {status}, for the reason printed above.")
    return Path(config.output_dir).expanduser()
