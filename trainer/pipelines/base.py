"""The seam between the core and a model family."""

from abc import ABC, abstractmethod
from pathlib import Path

from trainer.config.schema import Config
from trainer.config.targets import find_class
from trainer.data.cache import Cache
from trainer.models.spec import ModelSpec


class Pipeline(ABC):
    """Creating one finds or downloads its files and checks them against the config. It loads no weights."""

    specs: dict[str, ModelSpec]
    """One for each model in `config.models`."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.caches: dict[str, Cache] = {}
        """By model: the outputs to read instead of calling it."""

    @property
    def size_multiple(self) -> int:
        """What each side of a picture must be a multiple of."""
        return 1

    def notice(self) -> str | None:
        """Shown when a run starts."""
        return None

    @abstractmethod
    def export_shared_files(self, folder: Path) -> None:
        """Writes the parts of an export that belong to no model: tokenizers, a scheduler, an index."""

    @abstractmethod
    def how_to_load(self, folder: Path) -> str:
        """Python that opens an export."""


def open_pipeline(config: Config) -> Pipeline:
    return find_class("pipeline._target_", config.pipeline._target_, Pipeline)(config)  # type: ignore[type-abstract]
