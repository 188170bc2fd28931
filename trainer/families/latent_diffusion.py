"""What all latent diffusion families share: an autoencoder, text encoders, a denoiser and a sampler."""

import dataclasses
import functools
import inspect
import json
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch

from trainer.data.cache import Encoding
from trainer.data.example import Example
from trainer.data.image_dataset import ImageDataset
from trainer.data.loader import Batch, stack_samples
from trainer.errors import InputError, nearest, no_effect
from trainer.families import new_tokens
from trainer.families.codec import Codec, PixelCodec
from trainer.families.components import check_fields, choices_that
from trainer.families.diffusers_folder import DiffusersFolder
from trainer.families.noise_schedule import NoiseSchedule, sample_latents, schedule_for
from trainer.families.prompt_encoder import Edit, PromptEncoder
from trainer.families.prompts import PromptTokenizer, check_clip_skip, clip_skip_lines, clip_skip_warnings
from trainer.models.pretrained import LoadableSpec, library_class
from trainer.models.settings import NEW_TOKENS
from trainer.models.weights import read_json
from trainer.sharding.composite import Composite
from trainer.sharding.modules import Traits

EXPERT = "expert"
"""An entry of `prompts`: the denoiser that all their rows are for."""


@dataclasses.dataclass(frozen=True)
class Expert:
    """One of several denoisers. It takes the timesteps from `low` to below `high`."""

    name: str
    low: int
    high: int


class LatentDiffusion(DiffusersFolder):
    """A task uses `codec`, `prompt_encoder`, `noise_schedule`, `denoise` and `generate`.

    A family sets the class attributes, and implements `encode_text`, `join_prompts` and `call_denoiser`.
    """

    description = "a diffusion family, such as pipeline=sd15"
    text_encoders: ClassVar[tuple[str, ...]]
    codec_class: ClassVar[type[Codec]] = Codec
    options: ClassVar[tuple[str, ...]] = (*DiffusersFolder.options, "few_step")
    image_tokens_first: ClassVar[bool] = False
    """In a block that holds the image and the text as one sequence."""
    embeds_guidance: ClassVar[bool] = False
    """The denoiser takes the guidance scale as an input, instead of running twice."""
    unguided_scale: ClassVar[float] = 1.0
    """The stock pipeline's guidance scale that gives the prompted prediction as it is."""
    prompt_multiple: ClassVar[int] = 1
    """A denoiser that `masks_prompts` fills each prompt up to a multiple of this, with tokens that it reads."""
    sampled_prompts: ClassVar[int] = 6
    """How many of the data's captions are sampled, unless `sample.prompts` is set."""
    patch_size: ClassVar[int] = 1
    """Latents to a token of the denoiser, along each side."""
    latents_per_token: ClassVar[int] = 1
    """How many latents `call_denoiser` packs into the channels of the denoiser's input."""
    supported_config: ClassVar[Mapping[str, Mapping[str, Sequence[Any]]]] = {}
    """By model (or `model_index`), then by a field of its config: the values that the family obeys."""
    clip_encoders: ClassVar[tuple[str, ...]] = ()
    """Those that obey `pipeline.clip_skip`."""
    usual_clip_skip: ClassVar[int] = 1
    """The layer that the stock pipeline reads, from which it counts its own `clip_skip`."""
    token_file_keys: ClassVar[Mapping[str, str]] = {}
    """What the UIs call each text encoder in a new token's file, if there are several."""
    experts: tuple[Expert, ...] = ()
    """None, or two: that of the noisier timesteps first."""
    is_given_first_frame = False
    """The first frame of a clip's latents is clean, and only the others are `generated`."""

    def finish_open(self) -> None:
        if self.config.pipeline.clip_skip:
            check_clip_skip(self, self.config.pipeline.clip_skip)
        if self.config.sample.true_cfg > 1 and not self.embeds_guidance:
            raise InputError(
                "sample.true_cfg is for Flux. In this family, sample.guidance is classifier-free guidance."
            )
        self._check_sample_settings()
        self.prompt_encoder = self.make_prompt_encoder()
        self.new_tokens = self.prompt_encoder.new_tokens
        self.scheduler = self.load("scheduler")
        """The stock one, which makes samples unless `pipeline.few_step` is set."""
        if self.config.pipeline.few_step:  # refuses now what sampling or the export would refuse later
            self.noise_schedule.timesteps(self.config.sample.steps, self.sample_shape())

    def _check_sample_settings(self) -> None:
        options = self.config.sample
        if (self.config.data.frames or options.frames) and not self.makes_video:
            able = "Use pipeline=wan for video."
            raise InputError(f"data.frames and sample.frames do not apply: this family makes still images. {able}")
        if options.guidance_2 is not None and not self.experts:
            raise InputError("sample.guidance_2 is for the second of two experts, and this pipeline has one denoiser.")
        if options.size and self.is_conditioned:
            raise InputError("sample.size does not apply: each sample has the size of the example that it starts from.")
        if any(side % self.size_multiple for side in options.size or ()):
            raise InputError(f"sample.size={options.size} must be multiples of {self.size_multiple}.")

    @property
    def denoisers(self) -> tuple[str, ...]:
        return tuple(expert.name for expert in self.experts) or super().denoisers

    def check_sample_steps(self) -> None:
        """For a scheduler with discrete timesteps."""
        steps, most = self.config.sample.steps, self.scheduler.config.num_train_timesteps
        if steps > most:
            raise InputError(f"sample.steps={steps} must be at most {most}.")

    def why_no_option(self, key: str) -> str:
        if key in new_tokens.OPTIONS:
            able = choices_that(lambda family: key in family.options)
            return f" Its stock pipeline cannot load new tokens; those of {able} can."
        return " Its denoiser reads no hidden layer of a CLIP." if key == "clip_skip" else ""

    def built_in_traits(self, name: str) -> Traits:
        traits = super().built_in_traits(name)
        if name == "vae" and name in self.traits:
            return dataclasses.replace(traits, methods=(*traits.methods, *self.codec_class.methods))
        return traits

    def base_spec(self, name: str, arguments: dict[str, Any] | None = None) -> LoadableSpec:
        if name != NEW_TOKENS:
            return super().base_spec(name, arguments)
        if "new_tokens" not in self.options:
            raise InputError(f"models.{name} does not apply to this pipeline.{self.why_no_option('new_tokens')}")
        self.config.models[name].activation_checkpointing = False  # whatever the default: it has no blocks
        return new_tokens.NewTokensSpec(self)

    @functools.cached_property
    def codec(self) -> Codec:
        config = self.model_config("vae")
        return self.codec_class(config, self.codec_class.downscale_of(config), self.caches)

    @functools.cached_property
    def noise_schedule(self) -> NoiseSchedule:
        """Made on first use, so that a job on the VAE alone takes any scheduler."""
        return self.make_noise_schedule()

    @functools.cached_property
    def feature_layer(self) -> str:
        """The module that a head usually reads: a UNet's bottleneck, or a third of the way through a transformer."""
        denoiser = self.bases[self.denoiser].build_empty()
        if getattr(denoiser, "mid_block", None) is not None:
            return "mid_block"
        for name in ("transformer_blocks", "layers"):
            if blocks := getattr(denoiser, name, None):
                return f"{name}.{len(blocks) // 3}"
        raise InputError(f"This {type(denoiser).__name__} has no usual layer to read features from. Set task.layer.")

    def width_of(self, name: str) -> int:
        """A denoiser's is that of its `feature_layer`."""
        config: Any = self.bases[name].build_empty().config if self.config.origin_of(name) in self.denoisers else {}
        if "block_out_channels" in config:
            return config["block_out_channels"][-1]
        if "num_attention_heads" in config and "attention_head_dim" in config:
            return config["num_attention_heads"] * config["attention_head_dim"]
        return config.get("dim") or super().width_of(name)

    @property
    def size_multiple(self) -> int:
        return self.patch_size * self.codec.downscale

    @property
    def input_channels(self) -> int:
        """Of what `call_denoiser` gives the denoiser."""
        return self.codec.channels * self.latents_per_token

    def sample_size(self) -> tuple[int, int]:
        width, height = self.config.sample.size or [self.config.data.resolution] * 2
        return width, height

    def sample_shape(self, size: tuple[int, int] | None = None) -> tuple[int, ...]:
        """Of a sample's latents."""
        return self.codec.latent_shape(*size or self.sample_size())

    # What a family decides

    def make_prompt_encoder(self) -> PromptEncoder:
        return PromptEncoder(self)

    def make_noise_schedule(self) -> NoiseSchedule:
        return schedule_for(self.scheduler)

    def prompt_tokenizer(self, encoder: str) -> PromptTokenizer:
        tokenizer = self.load(encoder.replace("text_encoder", "tokenizer"))
        length = min(tokenizer.model_max_length, self.model_config(encoder)["max_position_embeddings"])
        return PromptTokenizer(tokenizer, length, self.config.data.caption_chunks)

    @abstractmethod
    def encode_text(self, model: Any, encoder: str, ids: torch.Tensor) -> Batch:
        """What the family reads of one text encoder: `pooled`, and entries such as `hidden` with a row for a token."""

    @abstractmethod
    def join_prompts(self, encoded: dict[str, Batch], batch: Batch) -> dict[str, Any]:
        """The `prompts` of `call_denoiser`, from each text encoder's `encode_text`."""

    def size_inputs(self, original: tuple[int, int], crop: tuple[int, int], size: tuple[int, int]) -> Batch:
        """For a denoiser that is told how its image was cropped. Each pair is horizontal, then vertical."""
        return {}

    def call_denoiser(self, model: Any, noisy: torch.Tensor, timesteps: torch.Tensor, prompts: Batch) -> torch.Tensor:
        """The prediction of `model`, in the shape of `noisy`."""
        raise NotImplementedError(f"{type(self).__name__} has no `call_denoiser`.")

    def generated(self, latents: torch.Tensor) -> torch.Tensor:
        """The part of a batch of latents that the denoiser makes. Only that counts in a loss."""
        return latents[:, :, 1:] if self.is_given_first_frame and latents.shape[2] > 1 else latents

    def with_given(self, models: Composite, latents: torch.Tensor, prompts: Batch) -> torch.Tensor:
        """Sampled latents on the host, with the part that is not `generated` put in."""
        return latents

    def shown_source(self, example: Example) -> torch.Tensor:
        """The pixels that a sample of an edit or of inpainting is shown under."""
        return example.conditioning

    def starting_noise(self, shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
        """Of one sample. It leaves the generator as the stock pipeline does before its first step."""
        return torch.randn(shape, generator=generator)

    def seeded_inputs(self, shape: tuple[int, ...], seeds: Sequence[int]) -> Batch:
        """Entries of the samples' batch that the stock pipeline also draws from their seeds."""
        return {}

    def is_guided(self, scale: float) -> bool:
        """Whether a sample also needs the unconditional prediction."""
        return scale > self.unguided_scale and not self.embeds_guidance

    def guide(self, unconditional: torch.Tensor, prompted: torch.Tensor, scale: float) -> torch.Tensor:
        """Classifier-free guidance, as the stock pipeline applies it."""
        return unconditional + (scale + (1 - self.unguided_scale)) * (prompted - unconditional)

    def sample_guidance(self) -> float | None:
        """The scale of classifier-free guidance in samples, if they use it."""
        options = self.config.sample
        if self.config.pipeline.few_step:
            return None
        if options.true_cfg > 1:
            return options.true_cfg
        return options.guidance if self.is_guided(options.guidance) else None

    def sample_warnings(self) -> list[str]:
        if self.sample_guidance() is not None:
            return []
        advice = " Set sample.true_cfg above 1." if self.embeds_guidance else ""
        given = [key for key in ("negative_prompt", "guidance_2") if getattr(self.config.sample, key)]
        return [no_effect(f"sample.{key}", "these samples use no classifier-free guidance") + advice for key in given]

    def warnings(self) -> list[str]:
        tokens = self.prompt_encoder.new_tokens
        own = self.sample_warnings() + clip_skip_warnings(self) + (tokens.left_behind() if tokens else [])
        return super().warnings() + own

    # What a task calls

    def check_model_configs(self) -> None:
        """Refuses models that ask for more than `denoise` gives them. A task that gives more skips this."""
        for name, supported in self.supported_config.items():
            if name == "model_index":
                check_fields(self.path(), self.index, supported)
            else:
                check_fields(self.bases[name].origin, self.model_config(name), supported)
        channels = self.input_channels
        if (taken := self.model_config(self.denoiser).get("in_channels", channels)) != channels:
            origin = self.bases[self.denoiser].origin
            hint = (
                " Other than in a stock inpainting pipeline, more need a task of your own." if taken > channels else ""
            )
            raise InputError(f"{origin} has in_channels={taken}, but the latents of the VAE give it {channels}.{hint}")

    def denoise(
        self, models: Composite, noisy: torch.Tensor, timesteps: torch.Tensor, prompts: Batch, model: str | None = None
    ) -> torch.Tensor:
        """The prediction, in fp32, of the family's denoiser or of another `model` of the same class.

        With two experts, each row gets that of its timestep's. Both then run, unless one is named here or in `prompts`.
        """
        model = model or prompts.get(EXPERT)
        if model or not self.experts:
            return self.call_denoiser(models[model or self.denoiser], noisy, timesteps, prompts).float()
        first, second = (self.denoise(models, noisy, timesteps, prompts, expert.name) for expert in self.experts)
        is_of_first = timesteps >= self.experts[0].low
        return torch.where(is_of_first.view(-1, *[1] * (noisy.ndim - 1)), first, second)

    def expert_schedules(self, schedule: NoiseSchedule) -> dict[str, NoiseSchedule]:
        """For each expert that trains, or for both if neither does, the part of `schedule` that is its own."""
        low, high = schedule.limits or (0, schedule.config.num_train_timesteps)
        trained = [expert for expert in self.experts if expert.name in self.config.trained_models]
        in_range = [expert for expert in self.experts if expert.low < high and low < expert.high]
        schedules = {}
        for expert in trained or in_range:
            if expert not in in_range:
                raise InputError(
                    f"{expert.name} takes the timesteps from {expert.low} to {expert.high}, and task.min_timestep and "
                    f"task.max_timestep leave it none. Set models.{expert.name}.mode=frozen."
                )
            schedules[expert.name] = schedule.between(max(low, expert.low), min(high, expert.high))
        return schedules

    def layer_to_tap(self, chosen: str | None) -> str:
        """The module of the denoiser that `task.layer` names, or else the family's usual one."""
        if self.makes_video:
            raise InputError("This job reads the denoiser's features as those of a still image, and cannot take clips.")
        modules = dict(self.specs[self.denoiser].build_empty().named_modules()) if chosen else {}
        if chosen and chosen not in modules:
            raise InputError(
                f"task.layer: {self.denoiser} has no module '{chosen}'. The nearest is '{nearest(chosen, modules)}'."
            )
        return chosen or self.feature_layer

    def feature_map(self, output: Any, latents: torch.Tensor) -> torch.Tensor:
        """What `models.tap` took from a block of the denoiser, as (batch, channels, height, width)."""
        has_streams = isinstance(output, tuple) and output[-1].ndim == 3  # the text's tokens, then the image's
        features = output[-1] if has_streams else output[0] if isinstance(output, tuple) else output
        if features.ndim == 4:
            return features
        patch = self.size_multiple // self.codec.downscale
        rows, columns = (side // patch for side in latents.shape[2:4])
        if features.ndim != 3 or features.shape[1] < (count := rows * columns):
            raise InputError(f"That layer gives a tensor of shape {list(features.shape)}, not the image's features.")
        tokens = features[:, :count] if has_streams or self.image_tokens_first else features[:, -count:]
        return tokens.transpose(1, 2).unflatten(2, (rows, columns))

    def generate(
        self,
        models: Composite,
        prompts: Sequence[str],
        seeds: Sequence[int],
        denoise: Callable[..., torch.Tensor] | None = None,
        extras: Batch | None = None,
        size: tuple[int, int] | None = None,
        *,
        model: str | None = None,
        sources: Sequence[Example] | None = None,
    ) -> torch.Tensor:
        """The images or clips that the stock pipeline makes from `torch.Generator().manual_seed(seed)`, on the host.

        They are those of `model`, or of a task's own `denoise`, which also takes the batch and finds `extras` in it.
        A family that `is_conditioned` takes one of `sources` for each prompt.
        """
        if model and denoise:
            raise ValueError("Give `model` or `denoise`, not both.")
        options, size = self.config.sample, size or self.sample_size()
        scale = self.sample_guidance()
        passes = 1 if scale is None else 2
        shared = self.size_inputs(size, (0, 0), size) | {"guidance": torch.tensor(options.guidance)}
        negatives = [options.negative_prompt] * len(prompts) * (passes - 1)
        captions = [*negatives, *prompts]
        examples: Sequence[Example | None] = [*sources] * passes if sources else [None] * len(captions)
        rows = [
            self.prompt_encoder.sample_inputs(caption, example, is_negative=at < len(negatives)) | shared
            for at, (caption, example) in enumerate(zip(captions, examples, strict=True))
        ]
        on_host = self.prompt_encoder.trim(stack_samples(rows))
        extras = self.seeded_inputs(self.sample_shape(size), seeds) | (extras or {})
        on_host |= {key: torch.cat([value] * passes) for key, value in extras.items()}
        batch = {key: models.to_device(value) for key, value in on_host.items()}
        encoded = self.prompt_encoder.encode(models, batch)

        def predict(latents: torch.Tensor, timestep: torch.Tensor) -> torch.Tensor:
            noisy, timesteps = map(models.to_device, (torch.cat([latents] * passes), timestep.repeat(len(rows))))
            expert = next((expert for expert in self.experts if timestep >= expert.low), None)
            routed = encoded | {EXPERT: expert.name} if expert else encoded
            if denoise:
                prediction = models.to_host(denoise(models, noisy, timesteps, routed, batch))
            else:
                prediction = models.to_host(self.denoise(models, noisy, timesteps, routed, model=model))
            if scale is None:
                return prediction
            unconditional, prompted = prediction.chunk(2)
            if expert in self.experts[1:] and options.guidance_2 is not None:
                return self.guide(unconditional, prompted, options.guidance_2)
            return self.guide(unconditional, prompted, scale)

        latents = self.sample_latents(predict, self.sample_shape(size), seeds, options.steps)
        return self.decode_each(models, self.with_given(models, latents, encoded))

    def sample_latents(
        self, predict: Callable[..., torch.Tensor], shape: tuple[int, ...], seeds: Sequence[int], steps: int
    ) -> torch.Tensor:
        """With the stock scheduler, on the host. `predict` takes noisy latents and one timestep."""
        options = self.noise_schedule.sampler_options(shape, steps)
        scheduler = self.noise_schedule.few_step_scheduler() if self.config.pipeline.few_step else self.scheduler
        return sample_latents(scheduler, steps, options, functools.partial(self.starting_noise, shape), seeds, predict)

    def decode_each(self, models: Composite, latents: torch.Tensor) -> torch.Tensor:
        """From the host to the host, an image a device at a time: a whole batch can take more memory than training."""
        parts = self.codec.unscale(latents).split(models.local_devices)
        # A rank with fewer images repeats one, since the others need its shards of the VAE.
        parts += parts[:1] * (models.largest_on_any_rank(len(parts)) - len(parts))
        decoded = [models.to_host(self.codec.decode(models, models.to_device(part))) for part in parts]
        return torch.cat(decoded)[: len(latents)]

    # Exports

    def start_export(self, folder: Path, changed: Collection[str]) -> list[str]:
        """New tokens have files of their own."""
        names = [name for name in super().start_export(folder, changed) if name != NEW_TOKENS]
        if self.config.pipeline.few_step and (index := folder / "model_index.json").is_file():
            scheduler = self.noise_schedule.few_step_scheduler()
            scheduler.save_pretrained(folder / "scheduler")
            entries = read_json(index) | {"scheduler": ["diffusers", type(scheduler).__name__]}
            index.write_text(json.dumps(entries, indent=2) + "\n")
        return names

    def lines_for_base(self) -> list[str]:
        if not (self.config.pipeline.few_step and self.noise_schedule.few_step):
            return []
        kind, changes = self.noise_schedule.few_step
        arguments = "".join(f", {key}={value!r}" for key, value in changes.items())
        return [
            f"from diffusers import {kind}",
            f"pipe.scheduler = {kind}.from_config(pipe.scheduler.config{arguments})",
        ]

    def how_to_load(self, folder: Path, shown_as: str | None = None) -> str:
        lines = [super().how_to_load(folder, shown_as)]
        if tokens := self.prompt_encoder.new_tokens:
            lines += tokens.loading_lines(shown_as or str(folder))
        lines += clip_skip_lines(self)
        if length := self._unusual_prompt_length():
            lines.append(f"# Trained on prompts of {length} tokens: call pipe(prompt, max_sequence_length={length})")
        if self.config.pipeline.few_step:
            steps, scale = self.config.sample.steps, self.config.sample.guidance
            scale = scale if self.embeds_guidance else self.unguided_scale
            lines.append(f"# Distilled: call pipe(prompt, num_inference_steps={steps}, guidance_scale={scale:g})")
        return "\n".join(lines)

    def _unusual_prompt_length(self) -> int | None:
        """If it is not the stock pipeline's. A denoiser that reads the padding computes something else with another."""
        length = self.config.pipeline.t5_tokens or self.config.pipeline.prompt_tokens
        if not length or self.masks_prompts:
            return None
        stock = inspect.signature(library_class("diffusers", self.stock_class).__call__).parameters
        return length if "max_sequence_length" in stock and stock["max_sequence_length"].default != length else None

    # Caches

    def encodings(
        self, datasets: Sequence[ImageDataset], prompts: Sequence[str], edits: Sequence[Edit] = ()
    ) -> list[Encoding]:
        """`prompts` are encoded with the captions, so that sampling needs no text encoder either.

        A family that `is_conditioned` also encodes the examples of `edits`.
        """
        text, encodings = self.prompt_encoder, []
        own = [rows.config for dataset in datasets for rows in getattr(dataset, "tables", ())] or [self.config.data]
        if not isinstance(self.codec, PixelCodec):
            is_cropped = any(data.crop == "random" for data in own)
            cropped = "data.crop=random gives it new pixels at every step" if is_cropped else None
            idle = ("encoder", "quant_conv") if prompts else None  # sampling still decodes
            images = functools.partial(self.codec.cache_inputs, datasets)
            encodings.append(Encoding("vae", self.cache_settings("vae"), images, self.codec.encode, cropped, idle))
        is_shuffled = any(data.shuffle_tags for data in own)
        changing = "data.shuffle_tags gives it new captions at every step" if is_shuffled else None
        if text.new_tokens:
            changing = "the new tokens pass through it"
        for name in self.text_encoders:
            captions = functools.partial(text.cache_inputs, name, datasets, prompts)
            encode = functools.partial(text.run_encoder, name)
            encodings.append(Encoding(name, self.cache_settings(name), captions, encode, changing))
        return encodings

    def cache_settings(self, model: str) -> str:
        """Whatever decides a model's cached outputs, besides its input, weights and dtype."""
        config = {key: value for key, value in self.model_config(model).items() if not key.startswith("_")}
        chunks = self.prompt_encoder.tokenizers[model].chunks if model in self.text_encoders else None
        skip = self.config.pipeline.clip_skip if model in self.clip_encoders else None
        return f"{self.stock_class} {chunks} {json.dumps(config, sort_keys=True)}" + (f" skip {skip}" if skip else "")
