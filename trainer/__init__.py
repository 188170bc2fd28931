"""Train several models at once under FSDP. The names below are the public API."""

import importlib
from typing import TYPE_CHECKING, Any

from trainer.compat import keep_moved_modules

if TYPE_CHECKING:
    from trainer.cli.api import train
    from trainer.config.schema import Config, bounded
    from trainer.data.conversations import Conversation, Conversations
    from trainer.data.example import Example
    from trainer.data.images import to_images
    from trainer.data.loader import COUNT, Batch
    from trainer.errors import InputError, RunError
    from trainer.models.composite import Composite
    from trainer.models.spec import Traits
    from trainer.pipelines.chat import ChatModel
    from trainer.pipelines.clip import Clip
    from trainer.pipelines.codec import Codec
    from trainer.pipelines.ddpm import Ddpm
    from trainer.pipelines.language_model import LanguageModelFamily
    from trainer.pipelines.latent_diffusion import LatentDiffusion
    from trainer.pipelines.noise_schedule import FlowSchedule, NoiseSchedule
    from trainer.pipelines.patches import from_tokens, to_tokens
    from trainer.pipelines.prompt_encoder import PromptEncoder
    from trainer.pipelines.prompts import PromptTokenizer, TemplateTokenizer
    from trainer.pipelines.video_codec import VideoCodec
    from trainer.seeding import Draws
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
    *("errors", "cli.api", "seeding", "models.composite", "data.loader", "data.example", "tasks.base"),
    *("config.schema", "data.images", "data.conversations", "pipelines.clip", "pipelines.chat"),
    *("pipelines.patches", "pipelines.video_codec", "pipelines.latent_diffusion", "pipelines.language_model"),
    *("tasks.diffusion", "pipelines.ddpm"),
)

keep_moved_modules()


def __getattr__(name: str) -> Any:
    """Imported on first use, so that the command line can refuse a typo before torch loads."""
    for home in _HOMES if name in __all__ else ():
        if hasattr(module := importlib.import_module(f"trainer.{home}"), name):
            return getattr(module, name)
    raise AttributeError(f"module 'trainer' has no attribute '{name}'")
