"""What is trained. Every contender takes its models, batch and adapter from here."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.gpu.random_weights import RandomFlux, RandomSdxl, RandomStableDiffusion
from benchmarks.workloads import Workload, skeleton
from trainer.families.latent_diffusion import LatentDiffusion
from trainer.models.weights import read_json

LORA_RANK = 16
LEARNING_RATE = 1e-5
MAX_GRAD_NORM = 1.0


@dataclass(frozen=True)
class Job(Workload):
    folder: Path
    pipeline: type[LatentDiffusion]
    timed_steps: int
    gigabytes: float
    """An estimate of what one contender takes of a GPU, which decides how many warm up together."""
    card: int
    """The gigabytes that the trainer's defaults plan for."""
    lora: bool = False
    """An adapter on the denoiser, under activation checkpointing. Otherwise it and the text encoders train whole."""
    streamed_gigabytes: float | None = None
    """As `gigabytes`, for a job that the trainer also runs with every block of the denoiser streamed."""
    t5_tokens: int | None = None
    workers: int = 4
    tiny: bool = False

    @property
    def model(self) -> Path:
        return self.folder / self.family

    @property
    def data(self) -> Path:
        return self.folder / f"images-{self.resolution}"

    @property
    def trained(self) -> tuple[str, ...]:
        return self.pipeline.denoiser, *(() if self.lora else self.pipeline.text_encoders)

    @property
    def compiled(self) -> tuple[str, ...]:
        """Frozen text encoders are too small a part of a step to be worth the wait."""
        return *self.trained, "vae"

    def prepare(self) -> None:
        for name, (_, class_name, _) in skeleton(self.family, self.model).items():
            if self.tiny:
                file = self.model / name / "config.json"
                file.write_text(json.dumps(read_json(file) | _tiny_sizes(self.family, class_name)))
        super().prepare()  # finds a model there, so it writes only the images


def list_jobs(folder: Path, *, tiny: bool) -> list[Job]:
    jobs = [
        Job(
            "SD 1.5 + text encoder",
            "sd15",
            512,
            4,
            folder,
            RandomStableDiffusion,
            timed_steps=30,
            gigabytes=25,
            card=32,
        ),
        Job("SDXL LoRA", "sdxl", 1024, 2, folder, RandomSdxl, timed_steps=10, gigabytes=14, card=24, lora=True),
        Job(
            "Flux LoRA",
            "flux",
            512,
            1,
            folder,
            RandomFlux,
            timed_steps=10,
            gigabytes=39,
            card=40,
            lora=True,
            streamed_gigabytes=18,
            t5_tokens=512,
        ),
    ]
    small = {"resolution": 16, "timed_steps": 2, "workers": 1, "tiny": True}
    return [dataclasses.replace(job, **small, t5_tokens=job.t5_tokens and 16) if tiny else job for job in jobs]


def _tiny_sizes(family: str, class_name: str) -> dict[str, Any]:
    width = 8
    blocks = {"block_out_channels": [width] * 2, "layers_per_block": 1, "norm_num_groups": 2}
    unet = blocks | {
        "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"],
        "up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"],
        "transformer_layers_per_block": 1,
        "attention_head_dim": 2,
        "cross_attention_dim": width,
    }
    if family == "sdxl":
        unet |= {"cross_attention_dim": 2 * width, "addition_time_embed_dim": 4}
        unet |= {"projection_class_embeddings_input_dim": width + 6 * 4}
    clip = {"hidden_size": width, "intermediate_size": width, "projection_dim": width}
    clip |= {"num_hidden_layers": 2, "num_attention_heads": 2}
    flux = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 8, "num_attention_heads": 2}
    flux |= {"joint_attention_dim": width, "pooled_projection_dim": width, "axes_dims_rope": [2, 2, 4]}
    vae = blocks | {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return {
        "UNet2DConditionModel": unet,
        "FluxTransformer2DModel": flux,
        "AutoencoderKL": vae,
        "CLIPTextModel": clip,
        "CLIPTextModelWithProjection": clip,
        "T5EncoderModel": {"d_model": width, "d_ff": width, "d_kv": 4, "num_heads": 2, "num_layers": 1},
    }[class_name]
