from trainer.config.schema import Config
from trainer.models import copies
from trainer.models.copies import MIRRORED as MIRRORED


def check_copies(config: Config) -> None:
    copies.check_copies(config.models)
