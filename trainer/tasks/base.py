"""The seam between the training loop and what is being learned."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from PIL import Image

from trainer.composite import Composite
from trainer.config.schema import Config
from trainer.data.dataset import Dataset, Example
from trainer.data.loader import Batch
from trainer.seeding import Draws


@dataclass(frozen=True)
class Phase:
    """One backward pass a micro-batch, then one clip and update of these models."""

    name: str
    updates: tuple[str, ...]


@dataclass(frozen=True)
class SampleRequest:
    """One cell of a sample grid. Cells with the same label share a row."""

    label: str
    seed: int
    input: Any = None


class Task(ABC):
    """Subclasses are dataclasses, whose fields are the `task.*` keys."""

    needs_captions: ClassVar[bool] = True

    def setup(self, config: Config, pipeline: Any) -> None:
        self.config, self.pipeline = config, pipeline

    def models(self) -> list[str]:
        """The models that the task calls. The others are not loaded."""
        return list(self.config.models)

    def phases(self) -> list[Phase]:
        return [Phase("train", tuple(self.config.trained_models))]

    @abstractmethod
    def prepare(self, example: Example, draws: Draws) -> Batch:
        """The tensors of one sample, made on the host. All randomness must come from `draws`."""

    @abstractmethod
    def loss(self, models: Composite, batch: Batch, phase: str) -> torch.Tensor | Batch:
        """One loss for each sample, or named terms of that shape to be added.

        Every rank must call the same models in the same order, whatever its batch holds.
        """

    def sample_requests(self, dataset: Dataset | None) -> list[SampleRequest]:
        return []

    def sample(self, models: Composite, requests: Sequence[SampleRequest]) -> list[Image.Image]:
        raise NotImplementedError(f"{type(self).__name__} has sample requests but no `sample`.")


def mean_per_sample(values: torch.Tensor) -> torch.Tensor:
    return values.flatten(1).mean(1)


def spread(count: int, wanted: int) -> list[int]:
    """Up to `wanted` indices, evenly spaced over `count`."""
    wanted = min(count, wanted)
    return [at * count // wanted for at in range(wanted)]
