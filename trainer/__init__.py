"""Train several models at once under FSDP. The names below are the public API."""

# ruff: noqa: F401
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

# The imports above are for type checkers and editors. A running program imports a name's module on first use.
_NAMES_BY_MODULE = {
    "cli.api": ["train"],
    "config.schema": ["Config"],
    "data.conversations": ["Conversation", "Conversations"],
    "data.example": ["Example"],
    "data.images": ["to_images"],
    "data.loader": ["COUNT", "Batch"],
    "errors": ["InputError", "RunError"],
    "families.chat": ["ChatModel"],
    "families.clip": ["Clip"],
    "families.codec": ["Codec"],
    "families.ddpm": ["Ddpm"],
    "families.language_model": ["LanguageModelFamily"],
    "families.latent_diffusion": ["LatentDiffusion"],
    "families.noise_schedule": ["FlowSchedule", "NoiseSchedule"],
    "families.patches": ["from_tokens", "to_tokens"],
    "families.prompt_encoder": ["PromptEncoder"],
    "families.prompts": ["PromptTokenizer", "TemplateTokenizer"],
    "families.video_codec": ["VideoCodec"],
    "fields": ["bounded"],
    "seeding": ["Draws"],
    "sharding.blocks": ["Traits"],
    "sharding.composite": ["Composite"],
    "tasks.base": ["Captioned", "Metric", "Phase", "SampleRequest", "Task", "mean_per_sample"],
    "tasks.diffusion": ["Diffusion"],
    "tasks.text_to_image": ["TextToImage"],
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'trainer' has no attribute '{name}'")
    return getattr(importlib.import_module(f"trainer.{_MODULE_OF[name]}"), name)
