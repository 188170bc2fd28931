"""Train several models at once under FSDP. The names below are the public API."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainer.cli.api import train
    from trainer.config.schema import Config
    from trainer.data.conversations import Conversation, Conversations
    from trainer.data.example import Example
    from trainer.data.images import to_images
    from trainer.data.loader import COUNT, Batch
    from trainer.errors import InputError, RunError
    from trainer.families.chat import ChatModel
    from trainer.families.clip import Clip
    from trainer.families.codec import Codec
    from trainer.families.ddpm import Ddpm
    from trainer.families.language_model import LanguageModelFamily
    from trainer.families.latent_diffusion import LatentDiffusion
    from trainer.families.noise_schedule import FlowSchedule, NoiseSchedule
    from trainer.families.patches import from_tokens, to_tokens
    from trainer.families.prompt_encoder import PromptEncoder
    from trainer.families.prompts import PromptTokenizer, TemplateTokenizer
    from trainer.families.video_codec import VideoCodec
    from trainer.fields import bounded
    from trainer.seeding import Draws
    from trainer.sharding.blocks import Traits
    from trainer.sharding.composite import Composite
    from trainer.tasks.base import Captioned, Metric, Phase, SampleRequest, Task, mean_per_sample
    from trainer.tasks.diffusion import Diffusion
    from trainer.tasks.text_to_image import TextToImage

__version__ = "0.3.0"
__all__ = [
    "COUNT",
    "Batch",
    "Captioned",
    "ChatModel",
    "Clip",
    "Codec",
    "Composite",
    "Config",
    "Conversation",
    "Conversations",
    "Ddpm",
    "Diffusion",
    "Draws",
    "Example",
    "FlowSchedule",
    "InputError",
    "LanguageModelFamily",
    "LatentDiffusion",
    "Metric",
    "NoiseSchedule",
    "Phase",
    "PromptEncoder",
    "PromptTokenizer",
    "RunError",
    "SampleRequest",
    "Task",
    "TemplateTokenizer",
    "TextToImage",
    "Traits",
    "VideoCodec",
    "bounded",
    "from_tokens",
    "mean_per_sample",
    "to_images",
    "to_tokens",
    "train",
]
_HOMES = (
    *("errors", "cli.api", "seeding", "sharding.composite", "data.loader", "data.example", "tasks.base"),
    *("fields", "config.schema", "data.images", "data.conversations", "families.clip", "families.chat"),
    *("families.patches", "families.video_codec", "families.latent_diffusion", "families.language_model"),
    *("tasks.diffusion", "families.ddpm"),
)


def __getattr__(name: str) -> Any:
    """Imported on first use, so that the command line can refuse a typo before torch loads."""
    for home in _HOMES if name in __all__ else ():
        if hasattr(module := importlib.import_module(f"trainer.{home}"), name):
            return getattr(module, name)
    raise AttributeError(f"module 'trainer' has no attribute '{name}'")
