"""The seam between the core and a model family."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from trainer.config.schema import Config
from trainer.data.cache import Cache
from trainer.models.settings import check_model_arguments
from trainer.models.spec import ModelSpec
from trainer.targets import find_class

if TYPE_CHECKING:
    from trainer.families.new_tokens import NewTokens
    from trainer.models.lora import LoraSpec

Adapters = Mapping[str, Mapping[str, torch.Tensor]]
"""By model, then by the model's own parameter name."""


class Pipeline(ABC):
    """Creating one finds or downloads its configs and checks them against the run's."""

    description: ClassVar[str]
    """What a task that needs this class asks the user for."""
    published: ClassVar[Mapping[str, Mapping[str, tuple[str, str, dict[str, Any]]]]] = {}
    """For `plan` without a download. By hub id, then by model: its library, its class and its config."""
    specs: dict[str, ModelSpec]
    """One for each model in `config.models`."""
    skipped: Collection[str] = ()
    """Models whose weights neither the run nor its export needs."""
    has_image_processor = False
    """Its stock processor scales the images, so by default it is given them at their full size."""

    edits_images: ClassVar[bool] = False
    """Each prompt comes with a source image: the conditioning image of its example."""
    masks_prompts: ClassVar[bool] = False
    """The denoiser ignores the padding of a `TemplateTokenizer`, so a micro-batch is cut to its longest prompt."""
    new_tokens: "NewTokens | None" = None

    def __init__(self, config: Config) -> None:
        self.config = config
        self.caches: dict[str, Cache] = {}
        """By model: the outputs to read instead of calling it."""

    @classmethod
    def accepts(cls, pipeline: "Pipeline") -> bool:
        """Whether a task that needs this class can run on `pipeline`."""
        return isinstance(pipeline, cls)

    @property
    def size_multiple(self) -> int:
        """What each side of an image must be a multiple of."""
        return 1

    @property
    def merges_adapters(self) -> bool:
        return self.config.export.merge_lora or self.config.export.single_file

    def skip_all_but(self, used: Collection[str]) -> None:  # noqa: B027 (most exports need every model)
        """Called before `fetch`. It may set `skipped`."""

    def limit_captions(self, tokens: int) -> None:  # noqa: B027
        """For `plan`, in a family that `masks_prompts`: no caption is longer."""

    def used_specs(self) -> dict[str, ModelSpec]:
        return {name: spec for name, spec in self.specs.items() if name not in self.skipped}

    def fetch(self) -> None:
        """Finds or downloads every weight file, so that nothing later in a long run needs the network."""
        for spec in self.used_specs().values():
            spec.weights  # noqa: B018 (found on first use)

    def config_files(self) -> dict[str, Path]:
        """The bases' files, other than weights, that decide what is learned. A name starts with its model's."""
        return {f"{name}/{file.name}": file for name, spec in self.specs.items() for file in spec.config_files()}

    def check_new_run(self) -> None:  # noqa: B027 (most check all when they open)
        """Refuses files that a run which has already been trained on them may go on with."""

    def notice(self) -> str | None:
        """Shown when a run starts."""
        return None

    def warnings(self) -> list[str]:
        """Shown when a run starts."""
        return []

    def sample_warnings(self) -> list[str]:
        """Of `sample.*` settings that this family, with these models, cannot obey."""
        return []

    @abstractmethod
    def hub_ids(self) -> list[str]:
        """The base models that came from the hub."""

    @abstractmethod
    def start_export(self, folder: Path, changed: Collection[str]) -> list[str]:
        """Writes what belongs to no model, such as an index. Returns the models to write, the `changed` among them."""

    @abstractmethod
    def export_adapters(self, folder: Path, adapters: Adapters) -> None: ...

    def kohya_models(self) -> dict[str, "LoraSpec"]:
        """Those whose adapters also go into the file for ComfyUI and the web UIs."""
        return {}

    def finish_export(self, folder: Path) -> None:  # noqa: B027 (few families have a second form)
        """Adds whatever is made from the exported models."""

    @abstractmethod
    def how_to_load(self, folder: Path, shown_as: str | None = None) -> str:
        """Python that opens the export in `folder`. With `shown_as` for its path, no local path appears."""


def open_pipeline(config: Config, *, with_weights: bool = True) -> Pipeline:
    check_model_arguments(config.models)
    pipeline = find_class("pipeline._target_", config.pipeline._target_, Pipeline)(config)  # type: ignore[type-abstract]
    if with_weights:
        pipeline.fetch()
    return pipeline
