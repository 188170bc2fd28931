"""DreamBooth (Ruiz et al. 2023): learn a subject from a few images, and keep its class by training on that too."""

import dataclasses
import functools
import re
from dataclasses import dataclass
from pathlib import Path

from trainer.data.example import Example
from trainer.data.image_dataset import ImageDataset
from trainer.data.loader import Batch
from trainer.data.settings import Source
from trainer.data.sources.tree import Tree
from trainer.errors import InputError
from trainer.fields import bounded
from trainer.seeding import Draws, derive_seed
from trainer.storage.files import digest
from trainer.tasks.base import SampleRequest
from trainer.tasks.diffusion import Diffusion

_GENERATED = re.compile(r"[0-9a-f]{8}-\d{5}\.png")


@dataclass
class DreamBooth(Diffusion):
    instance_prompt: str | None = None
    class_prompt: str | None = None
    """Setting it switches prior preservation on."""
    class_images: int = bounded(200, least=1)
    class_path: str | None = None
    prior_weight: float = bounded(1.0, above=0)

    def __post_init__(self) -> None:
        if not self.instance_prompt:
            raise InputError("task.instance_prompt is not set. Give one such as 'a photo of sks dog'.")
        if self.class_path and not self.class_prompt:
            raise InputError("task.class_path needs task.class_prompt, such as 'a photo of a dog'.")

    def finish_setup(self) -> None:
        super().finish_setup()
        if not self.reads_text:
            raise InputError("dreambooth needs a family that reads prompts. Use +experiment=sd_unet_te.")
        if self.pipeline.edits_images and self.class_prompt:
            raise InputError("task.class_prompt does not apply to a family that edits: class images have no sources.")
        if self.pipeline.makes_video and self.class_prompt:
            raise InputError("task.class_prompt makes still images, and this family makes video. Add data.sources.")
        self._class_folder = Path(self.class_path or Path(self.config.output_dir, "class_images")).expanduser()

    @functools.cached_property
    def _instance_sources(self) -> list[Source]:
        own = super().sources()
        if self.class_prompt and not all(source.validates for source in own):
            raise InputError("data.path has a subset with is_reg, which shows the class. Set task.class_prompt=null.")
        return [dataclasses.replace(s, caption=s.caption or self.instance_prompt) if s.validates else s for s in own]

    def why_unused(self, key: str) -> str | None:
        if key in ("task.class_images", "task.prior_weight") and not self.class_prompt:
            return "task.class_prompt is not set"
        return super().why_unused(key)

    def sources(self) -> list[Source]:
        if not self.class_prompt:
            return self._instance_sources
        # Half of the samples are of the class. With no weight, it has that share as regularisation images do.
        weight = sum(source.weight or 1.0 for source in self._instance_sources if not source.is_subset) or None
        prior = Source("task.class_path", str(self._class_folder), weight, self.class_prompt, self.class_images, False)
        return [*self._instance_sources, prior]

    def validation_dataset(self, path: str) -> ImageDataset:
        return self.read_images([Source("validation.path", path, caption=self.instance_prompt)])

    @property
    def generates_images(self) -> bool:
        return bool(self.class_prompt)

    def missing_images(self) -> dict[Path, SampleRequest]:
        present = set(Tree(self._class_folder).images) if self._class_folder.is_dir() else set()
        if not self.class_prompt:
            return {}
        tag = digest(self.class_prompt)[:8]
        if stale := sorted(name for name in present if _GENERATED.fullmatch(name) and not name.startswith(tag)):
            raise InputError(
                f"{self._class_folder} holds {len(stale)} image(s) that were generated for another task.class_prompt, "
                f"such as {stale[0]}. Set another task.class_path, or rename them if they do show this class."
            )
        if len(present) >= self.class_images:
            return {}
        if self.pipeline.inpaints:
            raise InputError(
                f"An inpainting model cannot make class images, and {self._class_folder} has {len(present)} of "
                f"{self.class_images}. Give them in task.class_path, or set task.class_prompt=null."
            )
        self.read_images(self._instance_sources)  # a fault in them should not wait for the generating
        names = {f"{tag}-{index:05d}.png": derive_seed("class", index) for index in range(self.class_images)}
        absent = [name for name in names if name not in present][: self.class_images - len(present)]
        return {self._class_folder / name: SampleRequest(self.class_prompt, names[name]) for name in absent}

    def prepare(self, example: Example, draws: Draws) -> Batch:
        sample = super().prepare(example, draws)
        if self.class_prompt:  # the mean loss is then the instance loss plus the weighted class loss
            is_prior = example.record.source == len(self._instance_sources)
            sample["loss_weight"] = sample["loss_weight"] * 2 * (self.prior_weight if is_prior else 1)
        return sample

    def default_prompts(self, dataset: ImageDataset | None) -> list[str]:
        return [prompt for prompt in (self.instance_prompt, self.class_prompt) if prompt]
