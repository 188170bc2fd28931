"""The `roles`, `pipeline`, `sample` and `export` settings."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from trainer.fields import bounded, one_of, ruled
from trainer.settings import DTYPES, MODES

Side = Annotated[int, {"least": 1}]


@dataclass
class RolesConfig:
    """How an experiment names models without knowing the family, which maps each role to its own models."""

    denoiser: str = one_of("frozen", *MODES)
    text_encoders: str = one_of("frozen", *MODES)
    autoencoder: str = one_of("frozen", *MODES)


@dataclass
class PipelineConfig:
    _target_: str = ""
    path: str | None = None
    revision: str | None = None
    variant: str | None = None
    config_path: str | None = None
    t5_tokens: int | None = bounded(None, least=2)
    prompt_tokens: int | None = bounded(None, least=2, most=2048)
    clip_skip: int | None = bounded(None, least=1)
    new_tokens: list[str] | None = None
    token_init: list[str] | None = None
    token_vectors: int | None = bounded(None, least=1)
    few_step: bool | None = None
    image_to_video: bool | None = None
    random_weights: bool | None = None
    processor_args: dict[str, Any] = field(default_factory=dict)


@dataclass
class SampleConfig:
    every: int = bounded(250, least=0)
    prompts: list[str] | None = ruled(None, blank=True)
    per_prompt: int = bounded(2, least=1)
    steps: int = bounded(25, least=1)
    guidance: float = bounded(7.5, least=0)
    guidance_2: float | None = bounded(None, least=0)
    """For the second of two experts. Null is `guidance`."""
    size: list[int] | None = ruled(None, kind=tuple[Side, Side] | None)
    """Width and height. Null is a square of `data.resolution`."""
    frames: int | None = bounded(None, least=1)
    """Null is the longest of `data.frames`."""
    negative_prompt: str | None = ruled(None, blank=True)
    true_cfg: float = bounded(1.0, least=1)


@dataclass
class ExportConfig:
    dtype: str | None = one_of(None, *DTYPES)
    shard_megabytes: float = bounded(5000.0, above=0)
    ema: bool = True
    merge_lora: bool = False
    single_file: bool = False
    every_checkpoint: bool = False
    push_to_hub: str | None = None
    private: bool = True
