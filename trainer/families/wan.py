"""Wan 2.1 and 2.2: UMT5, a causal video VAE, and one transformer or two experts, from text or from a first frame."""

import dataclasses
import functools
import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from diffusers import UniPCMultistepScheduler
from diffusers.pipelines.wan.pipeline_wan import prompt_clean
from transformers import CLIPImageProcessorPil

from trainer.data.cache import CacheInput, Encoding
from trainer.data.image_dataset import ImageDataset
from trainer.data.loader import Batch
from trainer.data.videos import import_av
from trainer.errors import InputError
from trainer.families import wan_architectures
from trainer.families.base import DEMO_MODELS
from trainer.families.components import check_fields
from trainer.families.flow_matching import FlowMatching
from trainer.families.latent_diffusion import Expert
from trainer.families.noise_schedule import FlowSchedule
from trainer.families.prompt_encoder import Edit, PromptEncoder
from trainer.families.prompts import PADDING, TemplateTokenizer
from trainer.families.wan_codec import STRIDE, WanCodec
from trainer.families.wan_first_frame import FirstFrameEncoder
from trainer.families.wan_names import ORIGINALS
from trainer.models.lora import LoraSpec
from trainer.models.lora_names import KohyaNaming
from trainer.sharding.composite import Composite
from trainer.sharding.modules import Traits

_IMAGE_TO_VIDEO = "WanImageToVideoPipeline"
_STOCK_TOKENS = 512
_FPS, _FPS_OF_5B = 16, 24
_NOISE_OF = {"transformer": "high", "transformer_2": "low"}
_TRANSFORMER = Traits(
    block_classes=("WanTransformerBlock",),
    overflows_in_fp16=True,
    lora_targets=("to_q", "to_k", "to_v", "to_out.0", "ffn.net.0.proj", "ffn.net.2"),
)


class WanSchedule(FlowSchedule):
    """The shift is the same for any size and length. UniPC, the stock sampler, calls it `flow_shift`."""

    def __init__(self, scheduler: Any, patch: int = 2, *, even_sigmas: bool = False) -> None:
        super().__init__(scheduler, patch, even_sigmas=even_sigmas)
        supported: dict[str, list[Any]] = {"use_dynamic_shifting": [False], "prediction_type": ["flow_prediction"]}
        check_fields("the scheduler", self.config, supported)
        self._shift = self.config["shift" if FlowSchedule.is_of(scheduler) else "flow_shift"]  # it may hold both
        self.few_step = "FlowMatchEulerDiscreteScheduler", {"stochastic_sampling": True, "shift": self._shift}

    @classmethod
    def is_of(cls, scheduler: Any) -> bool:
        return super().is_of(scheduler) or bool(scheduler.config.get("use_flow_sigmas"))

    def log_shift(self, shape: tuple[int, ...]) -> float:
        return math.log(self._shift)

    def share_of_draws(self) -> float:
        low, high = self.quantiles(self.limits or (0, self.config.num_train_timesteps), self.log_shift(()))
        return high - low


class Wan(FlowMatching):
    stock_class = "WanPipeline"
    other_stock_classes = (_IMAGE_TO_VIDEO,)
    makes_video = True
    text_encoders = ("text_encoder",)
    t5 = "text_encoder"
    optional_models = ("transformer_2", "image_encoder")
    stock_lora_models = ("transformer", "transformer_2")
    options = (*FlowMatching.options, "image_to_video")
    codec_class = WanCodec
    schedule_class = WanSchedule
    even_sigmas = False
    traits: ClassVar = {
        "transformer": _TRANSFORMER,
        "transformer_2": _TRANSFORMER,
        "text_encoder": Traits(block_classes=("UMT5Block",), overflows_in_fp16=True, lora_targets=("q", "k", "v", "o")),
        "image_encoder": Traits(block_classes=("CLIPEncoderLayer",)),
        "vae": WanCodec.traits,
    }
    supported_config: ClassVar = {
        "transformer": {"pos_embed_seq_len": [None]},  # that model also takes a last frame
        "vae": {"scale_factor_temporal": [STRIDE]},
    }
    kohya_naming = KohyaNaming("diffusion_model.", originals=ORIGINALS, writes_originals=True)
    has_single_file = True
    single_file_sign = "head.modulation"
    published: ClassVar = wan_architectures.PUBLISHED
    prompt_encoder: Any

    def open(self) -> None:
        super().open()
        has_token_timesteps, asked = bool(self.index.get("expand_timesteps")), self.config.pipeline.image_to_video
        if has_token_timesteps and asked is not None:  # the 5B model does both
            self.stock_class = _IMAGE_TO_VIDEO if asked else Wan.stock_class  # type: ignore[misc]
        if asked not in (None, self.is_conditioned):
            raise InputError(
                f"pipeline.image_to_video={str(asked).lower()} does not apply: {self.path()} is a {self.stock_class}. "
                "Only the 5B model does both."
            )
        self.is_given_first_frame = has_token_timesteps and self.is_conditioned
        self.config.data.fps = self.config.data.fps or (_FPS_OF_5B if has_token_timesteps else _FPS)
        self._open_experts()

    def _open_experts(self) -> None:
        boundary = self.index.get("boundary_ratio")
        if (boundary is None) == ("transformer_2" in self.traits):
            raise InputError(
                f"pipeline.path: {self.path()} needs both a transformer_2 and a boundary_ratio, or neither."
            )
        if boundary is None:
            return
        timesteps = self.load("scheduler").config.num_train_timesteps
        first = round(boundary * timesteps)
        if not (0 < first < timesteps and math.isclose(first, boundary * timesteps)):
            raise InputError(f"pipeline.path: boundary_ratio={boundary} must be a whole timestep inside {timesteps}.")
        self.experts = Expert("transformer", first, timesteps), Expert("transformer_2", 0, first)
        # So that `copy_of: denoiser` is of the expert that trains.
        self.denoiser = next((name for name in self.denoisers if name in self.config.trained_models), self.denoiser)

    def fetch(self) -> None:
        import_av()  # samples need it, even if the data is all images
        super().fetch()

    def finish_open(self) -> None:
        denoiser: Any = self.bases[self.denoiser].build_empty()
        self._patch: Sequence[int] = denoiser.config.patch_size
        check_fields(self.bases[self.denoiser].origin, {"patch_size[0]": self._patch[0]}, {"patch_size[0]": [1]})
        lengths = {"data.frames": self.config.data.frame_counts, "sample.frames": [self.sample_frames]}
        for key, frames in ((key, frames) for key, counts in lengths.items() for frames in counts):
            if extra := (frames - 1) % STRIDE:
                nearest = f"{frames - extra} or {frames - extra + STRIDE}"
                raise InputError(f"{key}: Wan's clips have 4n + 1 frames, so take {nearest} in place of {frames}.")
        vae = self.config.models["vae"]
        if vae.activation_checkpointing or vae.recomputed_blocks:
            raise InputError("Wan's VAE cannot be recomputed, since its blocks pass frames on from chunk to chunk.")
        super().finish_open()

    def warnings(self) -> list[str]:
        """The two experts have the same tensors, so only its name can tell that a file is the other's."""
        warnings = super().warnings()
        for name, other in itertools.permutations(self.denoisers, 2):
            model = self.config.models[name]
            paths = {"path": model.path, "lora.path": model.lora.path, "helper_lora.path": model.helper_lora.path}
            warnings += [
                f"models.{name}.{key} is {Path(path).name}, but {name} is the expert for {_NOISE_OF[name]} noise."
                for key, path in paths.items()
                if path and re.search(rf"(?<![a-z]){_NOISE_OF[other]}(?=noise|[^a-z])", Path(path).name.lower())
            ]
        return warnings

    def stock_reads(self, name: str, spec: LoraSpec) -> bool:
        """It adds adapters of zeros for an image encoder's keys and values, with no magnitude or rank of their own."""
        is_uniform = spec.kind == "lora" and len({size.rank for size in spec.sizes.values()}) == 1
        return super().stock_reads(name, spec) and (is_uniform or "image_encoder" not in self.traits)

    def comfyui_notes(self) -> list[str]:
        experts = [f"The {name} is the expert for {_NOISE_OF[name]} noise." for name in self.denoisers]
        return [" ".join(experts)] * (len(experts) > 1)

    @property
    def is_conditioned(self) -> bool:
        return self.stock_class == _IMAGE_TO_VIDEO

    @property
    def size_multiple(self) -> int:
        return math.lcm(*self._patch[1:]) * self.codec.downscale

    @property
    def input_channels(self) -> int:
        has_start_channels = self.is_conditioned and not self.is_given_first_frame
        return 2 * self.codec.channels + STRIDE if has_start_channels else self.codec.channels

    @functools.cached_property
    def codec(self) -> WanCodec:
        config = self.bases["vae"].build_empty().config  # with the defaults that Wan 2.1's file leaves out
        return WanCodec(config, self.caches, max(self.config.data.frame_counts, default=1))  # type: ignore[arg-type]

    @property
    def sample_frames(self) -> int:
        return self.config.sample.frames or max(self.config.data.frame_counts, default=1)

    def sample_shape(self, size: tuple[int, int] | None = None) -> tuple[int, ...]:
        return self.codec.latent_shape(*size or self.sample_size(), self.sample_frames)

    # Prompts

    def make_prompt_encoder(self) -> PromptEncoder:
        return FirstFrameEncoder(self) if self.is_conditioned else PromptEncoder(self)

    def prompt_tokenizer(self, encoder: str) -> TemplateTokenizer:
        padded = super().prompt_tokenizer(encoder)
        if "image_encoder" in self.traits and padded.length != _STOCK_TOKENS:
            raise InputError(f"pipeline.t5_tokens must be {_STOCK_TOKENS}, by which this model tells text from image.")
        return TemplateTokenizer(padded.stock, prompt_clean, padded.length)

    def encode_text(self, model: Any, encoder: str, ids: torch.Tensor) -> Batch:
        """Zeros follow the prompt. The denoiser reads them, with no mask, so they cannot be cut off."""
        is_token = ids != PADDING
        # Given the usual mask of two dimensions, transformers would wait for the device to see if it can be dropped.
        mask = is_token[:, None, None, :].float().log()
        hidden = model(input_ids=ids.clamp(min=0), attention_mask=mask).last_hidden_state
        return {"hidden": hidden * is_token[..., None]}

    def join_prompts(self, encoded: dict[str, Batch], batch: Batch) -> dict[str, Any]:
        return {"text": encoded["text_encoder"]["hidden"]}

    # Denoising

    def call_denoiser(self, model: Any, noisy: torch.Tensor, timesteps: torch.Tensor, prompts: Batch) -> torch.Tensor:
        """From text, the 5B model's timestep for each token is the same throughout, so one serves."""
        text = {"encoder_hidden_states": prompts["text"], "encoder_hidden_states_image": prompts.get("image")}
        if self.is_given_first_frame and noisy.shape[2] > 1:  # a still image is learned from its caption
            return self._continue_first_frame(model, noisy, timesteps, prompts["start"], text)
        if self.is_conditioned and not self.is_given_first_frame:
            is_known = noisy.new_zeros(len(noisy), STRIDE, *noisy.shape[2:])
            is_known[:, :, 0] = 1
            noisy = torch.cat([noisy, is_known, prompts["start"]], dim=1)
        return model(noisy, timestep=timesteps, **text).sample

    def _continue_first_frame(
        self, model: Any, noisy: torch.Tensor, timesteps: torch.Tensor, start: torch.Tensor, text: Batch
    ) -> torch.Tensor:
        """The first frame is clean, and its tokens have timestep 0. No loss can train what is predicted for it."""
        frames, height, width = noisy.shape[2:]
        by_token = timesteps[:, None, None].repeat(1, frames, height * width // math.prod(self._patch))
        by_token[:, 0] = 0
        prediction = model(torch.cat([start, noisy[:, :, 1:]], dim=2), timestep=by_token.flatten(1), **text).sample
        return torch.cat([prediction[:, :, :1].detach(), prediction[:, :, 1:]], dim=2)

    def with_given(self, models: Composite, latents: torch.Tensor, prompts: Batch) -> torch.Tensor:
        if not self.is_given_first_frame:
            return latents
        return torch.cat([models.to_host(prompts["start"])[: len(latents)], latents[:, :, 1:]], dim=2)

    # Caches

    def encodings(
        self, datasets: Sequence[ImageDataset], prompts: Sequence[str], edits: Sequence[Edit] = ()
    ) -> list[Encoding]:
        vae, text = super().encodings(datasets, prompts)
        if not self.is_conditioned:
            return [vae, text]
        encoder = self.prompt_encoder

        def starts(model: str) -> Iterator[CacheInput]:
            for view in (view for dataset in datasets for view in dataset.views()):
                yield encoder.entries(view, view.frames)[model]
            for _, example in edits:
                yield encoder.entries(example, self.sample_frames)[model]

        encodings = [dataclasses.replace(vae, inputs=lambda: itertools.chain(vae.inputs(), starts("vae"))), text]
        if encoder.image_processor:
            settings = f"{self.cache_settings('image_encoder')} {encoder.image_processor.to_json_string()}"
            inputs = functools.partial(starts, "image_encoder")
            encodings.append(Encoding("image_encoder", settings, inputs, encoder.features, vae.obstacle))
        return encodings

    @classmethod
    def finish_skeleton(cls, folder: Path) -> None:
        flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}
        UniPCMultistepScheduler(**flow).save_pretrained(folder / "scheduler")
        CLIPImageProcessorPil().save_pretrained(folder / "image_processor")
        index = json.loads((folder / "model_index.json").read_text())
        index |= wan_architectures.index_entries(json.loads((folder / "transformer/config.json").read_text()), index)
        (folder / "model_index.json").write_text(json.dumps(index))


class MiniatureWan(Wan):
    """Two experts that are small enough to train on a laptop."""

    def path(self) -> str:
        return self.config.pipeline.path or str(DEMO_MODELS / "wan")

    def finish_open(self) -> None:
        super().finish_open()
        if self.width_of(self.denoiser) > wan_architectures.NARROWEST // 2:
            raise InputError(f"The demo's learning rates and data would ruin {self.path()}. Use pipeline=wan.")

    def notice(self) -> str | None:
        if self.config.pipeline.path:
            return None
        return (
            "This is the demo: a miniature Wan 2.2 that moves 32-pixel shapes. For a real model, run\n"
            "  python -m trainer +experiment=video pipeline=wan data.path=<folder of captioned clips>"
        )
