"""What all latent diffusion families share: an autoencoder, text encoders, a denoiser and a sampler."""

import dataclasses
import functools
import inspect
import json
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch

from trainer.config.schema import Config
from trainer.data.cache import CacheInput, Encoding
from trainer.data.example import Example
from trainer.data.image_dataset import ImageDataset
from trainer.data.loader import Batch
from trainer.errors import InputError
from trainer.models.composite import Composite
from trainer.models.spec import Traits
from trainer.pipelines.diffusers_folder import DiffusersFolder
from trainer.pipelines.prompts import PromptTokenizer
from trainer.seeding import Draws

VAE_TRAITS = Traits(
    block_classes=("ResnetBlock2D",),
    methods=("encode", "decode"),
    overflows_in_fp16=True,
    stage_classes=("Encoder", "Decoder", "DownEncoderBlock2D", "UNetMidBlock2D", "UpDecoderBlock2D"),
)
CLIP_TRAITS = Traits(
    block_classes=("CLIPEncoderLayer",),
    lora_targets=("q_proj", "k_proj", "v_proj", "out_proj"),
    stage_classes=("CLIPTextModel", "CLIPTextModelWithProjection"),
)
_SHOWN_CHARACTERS = 60


class LatentDiffusion(DiffusersFolder):
    denoiser: ClassVar[str]
    text_encoders: ClassVar[tuple[str, ...]]
    embeds_guidance: ClassVar[bool] = False
    """The denoiser takes the guidance scale as an input, instead of running twice."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.tokenizers = {name: self.prompt_tokenizer(name) for name in self.text_encoders}
        self.scheduler = self.load("scheduler")
        self._vae = self.model_config("vae")
        if config.data.resolution % self.size_multiple:
            raise InputError(f"data.resolution={config.data.resolution} must be a multiple of {self.size_multiple}.")

    @property
    def downscale(self) -> int:
        return 2 ** (len(self.model_config("vae")["block_out_channels"]) - 1)

    @property
    def size_multiple(self) -> int:
        return self.downscale

    # The autoencoder

    def latent_shape(self, width: int, height: int) -> tuple[int, int, int]:
        return self._vae.get("latent_channels", 4), height // self.downscale, width // self.downscale

    def image_inputs(self, example: Example) -> Batch:
        return self.caches["vae"].read(example.key) if "vae" in self.caches else {"pixels": example.pixels}

    def encode_images(self, models: Composite, batch: Batch) -> Batch:
        """The `latent_mean` and `latent_deviation` of `image_inputs`, unscaled."""
        if "latent_mean" in batch:
            return batch
        distribution = models["vae"].encode(batch["pixels"]).latent_dist
        return {"latent_mean": distribution.mean.float(), "latent_deviation": (0.5 * distribution.logvar.float()).exp()}

    def decode_latents(self, models: Composite, unscaled: torch.Tensor) -> torch.Tensor:
        return models["vae"].decode(unscaled).sample.float()

    def scale_latents(self, unscaled: torch.Tensor) -> torch.Tensor:
        return (unscaled - (self._vae.get("shift_factor") or 0.0)) * self._vae.get("scaling_factor", 0.18215)

    def unscale_latents(self, latents: torch.Tensor) -> torch.Tensor:
        return latents / self._vae.get("scaling_factor", 0.18215) + (self._vae.get("shift_factor") or 0.0)

    # Prompts

    def prompt_tokenizer(self, encoder: str) -> PromptTokenizer:
        tokenizer = self.load(encoder.replace("text_encoder", "tokenizer"))
        length = min(tokenizer.model_max_length, self.model_config(encoder)["max_position_embeddings"])
        return PromptTokenizer(tokenizer, length, self.config.data.caption_chunks)

    def cut_captions(self, captions: Sequence[str]) -> list[str]:
        """A warning for each text encoder that cannot take all of some caption."""
        return [
            f"{len(cut)} of {len(captions)} caption(s) are cut to the {tokenizer.limit} tokens that {encoder} takes, "
            f"such as '{cut[0][:_SHOWN_CHARACTERS]}...'."
            for encoder, tokenizer in self.tokenizers.items()
            if (cut := tokenizer.too_long(captions))
        ]

    def prompt_inputs(self, caption: str | None) -> Batch:
        """For each text encoder its ids or, if they are cached, its outputs. None is the unconditional prompt."""
        inputs: Batch = {}
        for encoder, tokenizer in self.tokenizers.items():
            ids = tokenizer(caption or "")
            own = self.caches[encoder].read(str(ids.tolist())) if encoder in self.caches else {"ids": ids}
            inputs |= {f"{encoder}/{key}": value for key, value in own.items()}
        return inputs

    def encode_prompts(self, models: Composite, batch: Batch) -> Batch:
        """The keyword arguments of the denoiser."""
        encoded = {}
        for encoder in self.text_encoders:
            own = {key.partition("/")[2]: value for key, value in batch.items() if key.startswith(f"{encoder}/")}
            encoded[encoder] = self._encode_chunks(encoder, models, own) if "ids" in own else own
        return self.join_prompts(encoded, batch)

    def _encode_chunks(self, encoder: str, models: Composite, batch: Batch) -> Batch:
        ids, chunks = batch["ids"], self.tokenizers[encoder].chunks
        outputs = self.encode_text(models[encoder], encoder, ids.reshape(len(ids) * chunks, -1))
        by_chunk = {key: value.unflatten(0, (len(ids), chunks)) for key, value in outputs.items()}
        return {key: value[:, 0] if key == "pooled" else value.flatten(1, 2) for key, value in by_chunk.items()}

    @abstractmethod
    def encode_text(self, model: Any, encoder: str, ids: torch.Tensor) -> Batch:
        """What the family reads of one text encoder: `hidden`, a row for each token, or `pooled`, or both."""

    @abstractmethod
    def join_prompts(self, encoded: dict[str, Batch], batch: Batch) -> dict[str, Any]: ...

    def size_inputs(self, original: tuple[int, int], crop: tuple[int, int], size: tuple[int, int]) -> Batch:
        """For a denoiser that is told how its image was cropped. Each pair is horizontal, then vertical."""
        return {}

    # Caches

    def encodings(self, datasets: Sequence[ImageDataset], prompts: Sequence[str]) -> list[Encoding]:
        """`prompts` are encoded with the captions, so that sampling needs no text encoder either."""
        data = self.config.data

        def images() -> Iterator[CacheInput]:
            for view in (view for dataset in datasets for view in dataset.views()):
                yield CacheInput(view.key, view.record.name, functools.partial(_pixels, view), view.size)

        def texts(encoder: str) -> Iterator[CacheInput]:
            for text in dict.fromkeys(["", *prompts, *(text for dataset in datasets for text in dataset.captions())]):
                ids = self.tokenizers[encoder](text)
                yield CacheInput(str(ids.tolist()), f"'{text}'", {"ids": ids}.copy)

        def settings(model: str) -> str:
            config = {key: value for key, value in self.model_config(model).items() if not key.startswith("_")}
            chunks = self.tokenizers[model].chunks if model in self.tokenizers else None
            return f"{self.stock_class} {chunks} {json.dumps(config, sort_keys=True)}"

        cropped = "data.crop=random gives it new pixels at every step" if data.crop == "random" else None
        shuffled = "data.shuffle_tags gives it new captions at every step" if data.shuffle_tags else None
        idle = ("encoder", "quant_conv") if prompts else None  # sampling still decodes
        return [Encoding("vae", settings("vae"), images, self.encode_images, cropped, idle)] + [
            Encoding(
                name,
                settings(name),
                functools.partial(texts, name),
                functools.partial(self._encode_chunks, name),
                shuffled,
            )
            for name in self.text_encoders
        ]

    # Noise

    @abstractmethod
    def draw_noise_level(self, draws: Draws, shape: tuple[int, ...], min_snr_gamma: float | None) -> Batch:
        """`timestep` and `loss_weight`, and how the latents and the noise mix into the denoiser's input
        (`input_mix`) and its target (`target_mix`), as pairs of factors."""

    @abstractmethod
    def denoise(
        self, models: Composite, noisy: torch.Tensor, timesteps: torch.Tensor, prompts: Batch
    ) -> torch.Tensor: ...

    def schedule_options(self, shape: tuple[int, ...]) -> dict[str, Any]:
        """For the scheduler's `set_timesteps`."""
        return {}

    def generate(
        self,
        models: Composite,
        prompts: Sequence[str],
        seeds: Sequence[int],
        denoise: Callable[..., torch.Tensor],
        extras: Batch | None = None,
        size: tuple[int, int] | None = None,
    ) -> torch.Tensor:
        """The images that the stock pipeline makes from `torch.Generator().manual_seed(seed)`.

        `denoise` is the task's, and finds `extras` in its batch. The scheduler runs on the host, so the result does
        not depend on the device.
        """
        options, size = self.config.sample, size or (self.config.data.resolution,) * 2
        passes = 2 if options.guidance > 1 and not self.embeds_guidance else 1
        shared = self.size_inputs(size, (0, 0), size) | {"guidance": torch.tensor(options.guidance)}
        rows = [self.prompt_inputs(text) | shared for text in [*[None] * len(prompts) * (passes - 1), *prompts]]
        on_host = {key: torch.stack([row[key] for row in rows]) for key in rows[0]}
        on_host |= {key: torch.cat([value] * passes) for key, value in (extras or {}).items()}
        batch = {key: models.to_device(value) for key, value in on_host.items()}
        encoded, shape = self.encode_prompts(models, batch), self.latent_shape(*size)
        scheduler = type(self.scheduler).from_config(self.scheduler.config)
        scheduler.set_timesteps(options.steps, **self.schedule_options(shape))
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        step_options = {"generator": generators} if "generator" in inspect.signature(scheduler.step).parameters else {}
        latents = torch.stack([torch.randn(shape, generator=g) for g in generators])
        latents = latents * getattr(scheduler, "init_noise_sigma", 1.0)
        scale_input = getattr(scheduler, "scale_model_input", lambda sample, timestep: sample)
        for timestep in scheduler.timesteps:
            noisy = scale_input(torch.cat([latents] * passes), timestep)
            timesteps = models.to_device(timestep.repeat(len(noisy)))
            prediction = models.to_host(denoise(models, models.to_device(noisy), timesteps, encoded, batch))
            if passes == 2:
                plain, prompted = prediction.chunk(2)
                prediction = plain + options.guidance * (prompted - plain)
            latents = scheduler.step(prediction, timestep, latents, **step_options).prev_sample
        # One image a device at a time: decoding a whole batch can take more memory than training on it.
        parts = self.unscale_latents(latents).split(models.local_devices)
        return torch.cat([models.to_host(self.decode_latents(models, models.to_device(part))) for part in parts])


def _pixels(example: Example) -> Batch:
    return {"pixels": dataclasses.replace(example).pixels}  # a copy, or the example would keep them
