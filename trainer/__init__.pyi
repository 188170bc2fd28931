"""The public API."""

from trainer.cli.arguments import train as train
from trainer.config.schema import Config as Config
from trainer.data.conversations import Conversation as Conversation
from trainer.data.conversations import Conversations as Conversations
from trainer.data.example import Example as Example
from trainer.data.images import to_images as to_images
from trainer.data.loader import COUNT as COUNT
from trainer.data.loader import Batch as Batch
from trainer.data.samples import Video as Video
from trainer.errors import InputError as InputError
from trainer.errors import RunError as RunError
from trainer.families.chat import ChatModel as ChatModel
from trainer.families.clip import Clip as Clip
from trainer.families.codec import Codec as Codec
from trainer.families.codec import VideoCodec as VideoCodec
from trainer.families.codec import from_tokens as from_tokens
from trainer.families.codec import to_tokens as to_tokens
from trainer.families.ddpm import Ddpm as Ddpm
from trainer.families.flow_matching import LanguageModelFamily as LanguageModelFamily
from trainer.families.latent_diffusion import LatentDiffusion as LatentDiffusion
from trainer.families.noise_schedule import FlowSchedule as FlowSchedule
from trainer.families.noise_schedule import NoiseSchedule as NoiseSchedule
from trainer.families.prompt_encoder import PromptEncoder as PromptEncoder
from trainer.families.prompts import PromptTokenizer as PromptTokenizer
from trainer.families.prompts import TemplateTokenizer as TemplateTokenizer
from trainer.fields import bounded as bounded
from trainer.own_loop.sharded import Sharded as Sharded
from trainer.own_loop.sharded import shard as shard
from trainer.seeding import Draws as Draws
from trainer.sharding.composite import Composite as Composite
from trainer.sharding.modules import Traits as Traits
from trainer.tasks.base import Captioned as Captioned
from trainer.tasks.base import Metric as Metric
from trainer.tasks.base import Phase as Phase
from trainer.tasks.base import SampleRequest as SampleRequest
from trainer.tasks.base import Task as Task
from trainer.tasks.base import mean_per_sample as mean_per_sample
from trainer.tasks.callback import Callback as Callback
from trainer.tasks.callback import RunContext as RunContext
from trainer.tasks.diffusion import Diffusion as Diffusion
from trainer.tasks.rollouts import RewardTuning as RewardTuning
from trainer.tasks.rollouts import Rollouts as Rollouts
from trainer.tasks.text_to_image import TextToImage as TextToImage

__version__: str
