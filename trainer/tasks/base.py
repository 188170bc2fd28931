"""The seam between the training loop and what is being learned."""

import bisect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Union, get_args, get_origin

import numpy as np
import torch
from typing_extensions import TypeVar

from trainer.data.cache import Encoding
from trainer.data.dataset import ProgressBar, no_progress_bar
from trainer.data.loader import Batch, stack_samples
from trainer.data.settings import Source, configured_sources
from trainer.data.streams import is_stream
from trainer.errors import InputError, some_of
from trainer.families.base import Pipeline
from trainer.seeding import Draws
from trainer.sharding.composite import Composite

if TYPE_CHECKING:
    from PIL import Image

    from trainer.config.schema import Config
    from trainer.data.image_dataset import ImageDataset
    from trainer.data.samples import Video

CAPTION_KEYS = ("caption_column", "caption_per_line", "default_caption", "shuffle_tags", "keep_tags")
_KEYS_OF_ANY_DATA = ("path", "shuffle", "version", "workers", "cache", "cache_dir", "cache_megabytes")
_PLAIN_VALUES = (int, float, torch.Tensor, np.ndarray, np.generic, type(None))
_PROMPT_KEYS = ("steps", "guidance", "guidance_2", "per_prompt", "negative_prompt", "true_cfg", "size", "frames")
_GOLDEN_RATIO = (1 + 5**0.5) / 2


@dataclass(frozen=True)
class Phase:
    """One backward pass a micro-batch, then one clip and update of these models."""

    name: str
    updates: tuple[str, ...]
    every: int = 1
    """It runs at the steps that are multiples of this."""
    fresh_draws: bool = False
    """Its samples are prepared again, with random numbers of their own."""
    share: float | None = None
    """Phases that have one take turns: each step runs one of them, and each gets that share of the steps."""
    skips: tuple[str, ...] = ()
    """Trained models that its loss must not use. Their weights are not cast for it."""

    def __post_init__(self) -> None:
        if self.share is not None and not (self.share > 0 and self.every == 1):
            raise InputError(f"The phase '{self.name}' takes turns, so it needs a share above 0, and every=1.")
        if type(self.every) is not int or self.every < 1:
            raise InputError(f"The phase '{self.name}' has every={self.every}, which must be a whole number from 1.")


def whose_turn(phases: Sequence[Phase], seed: int, step: int) -> Phase | None:
    """Of the phases with a share. Multiples of the golden ratio keep to the shares over any stretch of steps."""
    rivals = [phase for phase in phases if phase.share]
    if not rivals:
        return None
    ends = list(itertools.accumulate(phase.share or 0.0 for phase in rivals))
    place = (Draws(seed).random("turns").random() + step * _GOLDEN_RATIO) % 1
    return rivals[bisect.bisect_left(ends, place * ends[-1])]


def validated_phases(phases: Sequence[Phase]) -> dict[str, float]:
    """The weight of each phase in the validation loss: the first alone, or it and those that it takes turns with."""
    shares = {phase.name: phase.share for phase in phases if phase.share} if phases[0].share else {phases[0].name: 1}
    return {name: share / sum(shares.values()) for name, share in shares.items()}


@dataclass(frozen=True)
class Metric:
    """A term of the loss's result that is logged, and not added to the loss.

    It has a value for each sample, or is one number: the mean over the micro-batch.
    """

    values: torch.Tensor | float


@dataclass(frozen=True)
class SampleRequest:
    """One cell of a sample grid. Cells with the same label share a row."""

    label: str
    seed: int
    input: Any = None


class Captioned(NamedTuple):
    """A sample whose text is made by the model, and is shown instead of the request's label."""

    image: Union["Image.Image", "Video"]
    text: str = ""


Sample = Union["Image.Image", Captioned, "Video"]
Family = TypeVar("Family", bound=Pipeline, default=Any)


class Task(ABC, Generic[Family]):
    """Subclasses are dataclasses, whose fields are the `task.*` keys.

    `Task[LatentDiffusion]` gives `self.pipeline` that type, and refuses any other family. A plain `Task` takes any.
    """

    needs_captions: bool = True
    needs_conditioning: bool = False
    needs_pixels: bool = True
    """If not, `data.path` may be a text file of prompts."""
    samples_from_prompts: ClassVar[bool] = True
    is_text_to_image: ClassVar[bool] = False
    has_validation_loss: ClassVar[bool] = True
    """False if the loss does not say how good the model is. Validation then leaves it out."""
    branches_on_batch: ClassVar[bool] = False
    """Whether a model's shapes depend on the values of large inputs, which `plan` must then really compute."""
    state_rules: ClassVar[Mapping[str, str]] = {}
    """By key of `state_dict`, how the ranks' changes are combined. The others must be the same on all ranks."""
    _family: ClassVar[type[Pipeline] | None] = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for base in vars(cls).get("__orig_bases__", ()):
            for argument in get_args(base) if issubclass(get_origin(base) or base, Task) else ():
                if isinstance(argument, type) and issubclass(argument, Pipeline):
                    cls._family = argument
        if "__orig_bases__" in vars(cls):  # OmegaConf would take its type arguments for those of a dict
            delattr(cls, "__orig_bases__")

    def setup(self, config: "Config", pipeline: Family) -> None:
        if self._family and not self._family.accepts(pipeline):
            needed = vars(self._family).get("description", f"a pipeline of the class {self._family.__name__}")
            raise InputError(f"This experiment needs {needed}. Its pipeline is a {type(pipeline).__name__}.")
        is_judged = self.has_validation_loss or self.has_validation_outputs or config.validation.scorers
        if (config.validation.path or config.validation.fraction) and not is_judged:
            raise InputError(
                f"{type(self).__name__} has no validation loss. To judge it, give it validation_outputs or, for a "
                "diffusion job, set validation.scorers."
            )
        if type(self).validation_metrics is not Task.validation_metrics and not self.has_validation_outputs:
            raise InputError(
                f"{type(self).__name__}.validation_metrics gets its rows from validation_outputs. Add that."
            )
        self.config, self.pipeline = config, pipeline
        self.progress_bar: ProgressBar = no_progress_bar
        self.step = 0
        self.finish_setup()

    def finish_setup(self) -> None:
        """Checks the settings, now that `config` and `pipeline` are there."""

    def refuse_prompts(self, reason: str) -> None:
        if self.config.sample.prompts or self.config.data.caption_chunks > 1:
            raise InputError(f"sample.prompts and data.caption_chunks do not apply: {reason}.")

    @property
    def step(self) -> int:
        """The step that `loss` is called for, from 1."""
        self.has_read_step = True
        return self._current_step

    @step.setter
    def step(self, step: int) -> None:
        self._current_step, self.has_read_step = step, False

    @property
    def step_draws(self) -> Draws:
        """Random numbers that are the same for the whole step, on every rank, so they may choose what is called."""
        return Draws(self.config.seed, "step", self.step)

    @property
    def is_built_in(self) -> bool:
        """`auto` takes shortcuts only with code that is known to allow them."""
        return type(self).__module__.startswith("trainer.")

    @property
    def has_stock_samples(self) -> bool:
        """Those read no prompt but their requests', and branch on no value."""
        return self.is_built_in

    def state_dict(self) -> Mapping[str, Any]:
        """What `loss` changes in the task. Every checkpoint holds it."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        raise InputError(
            f"{type(self).__name__} has the state {some_of(list(state))}, in itself or in its checkpoint, and needs a "
            "load_state_dict for it."
        )

    def watched_attributes(self) -> list[str]:
        """Without a `state_dict`, a number or a tensor that `loss` changes is taken for state."""
        if self.is_built_in or type(self).state_dict is not Task.state_dict:
            return []
        own = vars(self).keys() - {"_current_step", "has_read_step"}
        return sorted(name for name in own if isinstance(vars(self)[name], _PLAIN_VALUES))

    def graph_key(self) -> Hashable:
        """For `backend.cuda_graphs`: the Python values that change what `loss` computes from step to step.

        Each key gets a graph of its own. A task that gives none, and whose loss reads `step`, runs eagerly.
        """
        return None

    def models(self) -> list[str]:
        """The models that the task calls. The others are not loaded."""
        return list(self.config.models)

    def phases(self) -> list[Phase]:
        return [Phase("train", tuple(self.config.trained_models))]

    def weight_limits(self, model: str, name: str) -> tuple[float, float] | None:
        """The least and the most that a trained parameter is clamped to, at the start and after each update."""
        return None

    @property
    def reads_images(self) -> bool:
        return type(self).dataset is Task.dataset

    @property
    def reads_masks(self) -> bool:
        """Whether the loss obeys `example.mask`. If not, `data.mask` is refused."""
        return False

    def dataset(self) -> Any:
        """Anything with `len` and indexing that can be pickled, or a stream. By default, the images of `sources`."""
        return self.read_images(self.sources())

    def sources(self) -> list[Source]:
        return self._with_subsets(configured_sources(self.config.data))

    def _with_subsets(self, sources: Sequence[Source]) -> list[Source]:
        from trainer.data.sources.kohya import with_subsets

        job = {"needs_conditioning": self.needs_conditioning, "has_image_processor": self.pipeline.has_image_processor}
        return with_subsets(sources, self.config.data, **job)

    def row_weights(self, dataset: Any) -> Any:
        """How likely each row of `dataset()` is to be drawn, as in a `WeightedRandomSampler`. None shows each once."""
        return None

    def validation_dataset(self, path: str) -> Any:
        """The data at `validation.path`."""
        if not self.reads_images:
            raise InputError(
                f"{type(self).__name__} reads its own data, so validation.path needs its validation_dataset(path). "
                "Add that method, or use validation.fraction."
            )
        return self.read_images([Source("validation.path", path)])

    def read_images(self, sources: Sequence[Source]) -> "ImageDataset":
        from trainer.data.image_dataset import ImageDataset  # a task with its own data needs no PIL or pyarrow
        from trainer.data.listing import Needs

        if self.config.data.frames and self.is_built_in and not self.pipeline.makes_video:
            raise InputError("data.frames does not apply: this job trains on still images. Use pipeline=wan for video.")
        multiple, edits = self.pipeline.size_multiple, self.pipeline.edits_images
        pixels = self.needs_pixels or self.needs_conditioning or self.pipeline.is_conditioned
        inpaints = self.pipeline.inpaints and self.is_text_to_image
        needs = Needs(self.needs_captions, self.needs_conditioning, multiple, self.reads_masks, pixels, edits, inpaints)
        elsewhere = {"validation.path": self.config.validation.path, "output_dir": self.config.output_dir}
        return ImageDataset(self._with_subsets(sources), self.config.data, needs, self.progress_bar, elsewhere)

    @property
    def generates_images(self) -> bool:
        """Whether `missing_images` may ask for any. They are made with the `sample.*` settings."""
        return type(self).missing_images is not Task.missing_images

    def missing_images(self) -> dict[Path, SampleRequest]:
        """Files that `sample` must make, with the base weights, before the data can be read."""
        return {}

    def why_unused(self, key: str) -> str | None:
        """Why a key that the user typed does nothing under this task. It is called before `setup`."""
        section, _, rest = key.partition(".")
        if section == "data" and not self.reads_images and rest not in _KEYS_OF_ANY_DATA:
            return "this task reads its own data"
        if section == "data" and not self.needs_captions and rest in CAPTION_KEYS:
            return "this task reads no text"
        if key == "pipeline.clip_skip" and not any(name.startswith("text_encoder") for name in self.models()):
            return "this task calls no text encoder"
        if section == "sample" and type(self).sample is Task.sample and rest != "every":
            return "this task makes no samples"
        if rest in _PROMPT_KEYS and section == "sample" and not self.samples_from_prompts:
            return "this task's samples are not drawn from prompts"
        if section == "models" and not rest.endswith(".path") and (name := rest.split(".")[0]) not in self.models():
            return f"this task does not use {name}"
        return None

    def check_data(self, dataset: Any) -> list[str]:
        """Warnings to show before training."""
        return []

    def encodings(self, datasets: Sequence[Any], requests: Sequence[SampleRequest]) -> list[Encoding]:
        """What `data.cache` may keep."""
        return []

    def example_to_plan(self) -> Any:
        """What `plan` fills a batch with, if the task reads its own data. It should be the largest example."""
        dataset = self.dataset()
        return next(iter(dataset)) if is_stream(dataset) else dataset[0]

    def for_validation(self) -> "Task":
        """The task whose first phase gives the validation loss, which should not depend on the options swept."""
        return self

    @abstractmethod
    def prepare(self, example: Any, draws: Draws) -> Batch:
        """The tensors and other values of one sample, made on the host. All randomness must come from `draws`."""

    def collate(self, samples: list[Batch]) -> Batch:
        """One micro-batch from what `prepare` gave. Override it for samples of different shapes."""
        return stack_samples(samples)

    @abstractmethod
    def loss(self, models: Composite, batch: Batch, phase: str) -> torch.Tensor | Mapping[str, torch.Tensor | Metric]:
        """One loss for each sample, or named terms of that shape to be added.

        Every rank must call the same models in the same order, whatever its batch holds.
        """

    @property
    def has_validation_outputs(self) -> bool:
        return type(self).validation_outputs is not Task.validation_outputs

    def validation_outputs(self, models: Composite, batch: Batch) -> Mapping[str, Any]:
        """Tensors or lists with one row for each sample of a held-out micro-batch. There are no gradients."""
        return {}

    def validation_metrics(self, outputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """Numbers, from those rows of the whole validation set: in order, without padding, and on the host."""
        for name in (name for name, rows in outputs.items() if not isinstance(rows, torch.Tensor) or rows.ndim > 1):
            raise InputError(f"The validation output '{name}' is not one number a sample, so add validation_metrics.")
        return {name: rows.double().mean() for name, rows in outputs.items()}

    def sample_requests(self, dataset: Any) -> list[SampleRequest]:
        """The `sample` command first asks with no data set, and reads the data only if that gives nothing."""
        return []

    def sample(self, models: Composite, requests: Sequence[SampleRequest]) -> Sequence[Sample]:
        raise NotImplementedError(f"{type(self).__name__} has sample requests but no `sample`.")


def mean_per_sample(values: torch.Tensor) -> torch.Tensor:
    return values.flatten(1).mean(1)
