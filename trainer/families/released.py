"""Keeps tasks and families of version 0.1 working. New code has no use for anything here.

They call and override methods of the pipeline that now belong to its codec, prompt encoder and noise schedule. An old
name runs the part's own method, and a family's override of an old name replaces that method on the part.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from trainer.data.loader import Batch
from trainer.errors import InputError
from trainer.families.codec import Codec
from trainer.families.noise_schedule import NoiseSchedule
from trainer.families.prompt_encoder import PromptEncoder
from trainer.sharding.composite import Composite

_MOVED = {
    "codec": {
        "latent_shape": "latent_shape",
        "image_inputs": "inputs",
        "encode_images": "encode",
        "decode_latents": "decode",
        "scale_latents": "scale",
        "unscale_latents": "unscale",
    },
    "prompt_encoder": {"cut_captions": "cut_captions", "prompt_inputs": "inputs", "encode_prompts": "encode"},
    "noise_schedule": {"draw_noise_level": "draw", "_log_shift": "log_shift", "schedule_options": "sampler_options"},
}


class ReleasedMethods:
    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for part in _MOVED:
            if _overrides(cls, part):
                setattr(cls, f"make_{part}", _with_overrides(part, getattr(cls, f"make_{part}")))
        if _changes_the_denoisers_inputs(cls) and "supported_config" not in vars(cls):
            cls.check_model_configs = _no_check  # type: ignore[attr-defined]
        for name in ("denoise", "generate"):
            if "model" not in inspect.signature(getattr(cls, name)).parameters:
                setattr(cls, name, _taking_model(getattr(cls, name)))

    @property
    def tokenizers(self: Any) -> dict[str, Any]:
        return self.prompt_encoder.tokenizers

    @tokenizers.setter
    def tokenizers(self: Any, tokenizers: dict[str, Any]) -> None:
        self.prompt_encoder.tokenizers = tokenizers

    def schedule_options(self: Any, shape: tuple[int, ...]) -> dict[str, Any]:
        return type(self.noise_schedule).sampler_options(self.noise_schedule, shape, self.config.sample.steps)

    @classmethod
    def accepts(cls, pipeline: Any) -> bool:
        """A family did not have to subclass `LatentDiffusion`: its methods were enough. Such a one is given parts."""
        if isinstance(pipeline, ReleasedMethods) or ReleasedMethods not in cls.__bases__:
            return isinstance(pipeline, cls)
        if not hasattr(pipeline, "encode_images"):
            return False
        for part, kind in (
            ("codec", Codec),
            ("prompt_encoder", PromptEncoder),
            ("noise_schedule", _FamilysOwnSchedule),
        ):
            setattr(pipeline, part, _override(object.__new__(kind), part, pipeline))
        pipeline.edits_images, pipeline.check_model_configs = False, _no_check
        return True


def _changes_the_denoisers_inputs(family: type) -> bool:
    """Such a family, if it is not one of ours, may obey fields of its models' configs that its parent does not."""
    names = ("denoise", "encode_text", "join_prompts", *_MOVED["codec"], *_MOVED["prompt_encoder"])
    return not family.__module__.startswith("trainer.") and any(name in vars(family) for name in names)


def _no_check(pipeline: Any = None) -> None:
    pass


def _forwarding(part: str, name: str) -> Callable[..., Any]:
    def call(pipeline: Any, *args: Any, **kwargs: Any) -> Any:
        owner = getattr(pipeline, part)
        return getattr(type(owner), name)(owner, *args, **kwargs)  # the class's, as an override may be calling

    return call


for _part, _names in _MOVED.items():
    for _old in _names.keys() - vars(ReleasedMethods).keys():
        setattr(ReleasedMethods, _old, _forwarding(_part, _names[_old]))


def _overrides(family: type, part: str) -> list[str]:
    return [old for old in _MOVED[part] if getattr(family, old, None) not in (None, getattr(ReleasedMethods, old))]


def _override(owner: Any, part: str, pipeline: Any) -> Any:
    adapted = {
        "schedule_options": lambda shape, steps: pipeline.schedule_options(shape),
        "draw_noise_level": lambda draws, shape, min_snr_gamma=None: pipeline.draw_noise_level(
            draws, shape, min_snr_gamma
        ),
    }
    for old in _overrides(type(pipeline), part):
        setattr(owner, _MOVED[part][old], adapted.get(old) or getattr(pipeline, old))
    return owner


def _with_overrides(part: str, make: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def make_part(pipeline: Any) -> Any:
        try:
            owner = make(pipeline)
        except InputError:
            if "draw_noise_level" not in _overrides(type(pipeline), part):
                raise
            owner = _FamilysOwnSchedule(pipeline.scheduler)
        return _override(owner, part, pipeline)

    return make_part


class _FamilysOwnSchedule(NoiseSchedule):
    """Of a scheduler that only the family's `draw_noise_level` knows."""

    takes_min_snr = True

    def draw(self, *args: Any, **kwargs: Any) -> Batch:
        raise InputError("This family's scheduler is not one that the trainer can draw noise levels for.")

    def at(self, timesteps: torch.Tensor) -> Batch:
        raise InputError("This task needs noise levels at given timesteps. Give the family a make_noise_schedule.")


def _taking_model(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method, assigned=("__name__", "__qualname__", "__doc__"))
    def call(pipeline: Any, models: Composite, *args: Any, model: str | None = None, **kwargs: Any) -> Any:
        return method(pipeline, _Renamed(models, pipeline.denoiser, model) if model else models, *args, **kwargs)

    del call.__wrapped__  # its signature must show `model`
    return call


class _Renamed:
    """The models, with another in the place of the denoiser, which an old `denoise` looks up by name."""

    def __init__(self, models: Composite, denoiser: str, model: str) -> None:
        self._models, self._names = models, {denoiser: model}
        self.compute_dtypes = models.compute_dtypes | {denoiser: models.compute_dtypes[model]}

    def __getitem__(self, name: str) -> Any:
        return self._models[self._names.get(name, name)]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._models, self._names.get(name, name))

    def within(self, name: str, *arguments: Any) -> Any:
        return self._models.within(self._names.get(name, name), *arguments)
