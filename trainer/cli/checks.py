from trainer.cli.job import Job
from trainer.config.schema import Config


def warn_of_unused(config: Config, given: list[str]) -> None:
    Job(config, given=given).check()
