"""Random-weight Stable Diffusion pipelines of known sizes, and images for them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from trainer.families.components import Component, built_in_families
from trainer.planning.planner import write_skeleton

WORK = Path("runs/benchmarks")
IMAGES = 64


@dataclass(frozen=True)
class Workload:
    name: str
    family: str
    resolution: int
    per_device: int

    @property
    def model(self) -> Path:
        return WORK / self.name

    @property
    def data(self) -> Path:
        return WORK / f"images-{self.resolution}"

    def settings(self, devices: int, accumulation: int = 1) -> list[str]:
        paths = [f"pipeline={self.family}", f"pipeline.path={self.model}", f"data.path={self.data}"]
        batch = [
            f"train.batch_size={self.per_device * devices * accumulation}",
            f"train.micro_batch_size={self.per_device}",
        ]
        return [
            "+experiment=sd_unet_te",
            *paths,
            *batch,
            f"data.resolution={self.resolution}",
            f"devices={devices}",
            "sample.every=0",
        ]

    def prepare(self) -> None:
        if not (self.model / "model_index.json").exists():
            _write_model(self)
        self.write_images()

    def write_images(self) -> None:
        self.data.mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng(0)
        for index in range(IMAGES) if not any(self.data.iterdir()) else ():
            blocks = Image.fromarray(rng.integers(0, 256, (8, 8, 3), dtype=np.uint8))
            blocks.resize((self.resolution,) * 2).save(self.data / f"{index:03d}.png")
            (self.data / f"{index:03d}.txt").write_text(f"image {index}")


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("thin", "sd15", 16, 1),
        Workload("mid", "sd15", 128, 4),
        Workload("mid-flux", "flux", 128, 4),
        Workload("mid-wan", "wan", 512, 1),
        Workload("sd15", "sd15", 512, 4),
        Workload("sd15-256", "sd15", 256, 1),
        Workload("sdxl", "sdxl", 1024, 1),
    )
}
_MID = {
    "unet": {"block_out_channels": [96, 192, 384, 384], "cross_attention_dim": 256},
    "text_encoder": {
        "hidden_size": 256,
        "intermediate_size": 1024,
        "num_hidden_layers": 6,
        "num_attention_heads": 4,
        "vocab_size": 600,
        "bos_token_id": 512,
        "eos_token_id": 513,
    },
    "vae": {"block_out_channels": [32, 64, 128, 128], "layers_per_block": 1},
}
_THIN = {
    "unet": {
        "block_out_channels": [8, 16, 32, 32],
        "cross_attention_dim": 8,
        "norm_num_groups": 4,
        "attention_head_dim": 2,
    },
    "text_encoder": _MID["text_encoder"]
    | {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 12, "num_attention_heads": 2},
    "vae": {
        "block_out_channels": [32, 32],
        "down_block_types": ["DownEncoderBlock2D"] * 2,
        "up_block_types": ["UpDecoderBlock2D"] * 2,
    },
}
_MID_FLUX = {
    "transformer": {
        **{"num_layers": 2, "num_single_layers": 4, "num_attention_heads": 12, "attention_head_dim": 64},
        **{"axes_dims_rope": [16, 24, 24], "joint_attention_dim": 128, "pooled_projection_dim": 256},
    },
    "text_encoder": _MID["text_encoder"] | {"num_hidden_layers": 1},
    "text_encoder_2": {"d_model": 128, "d_ff": 256, "num_heads": 2, "num_layers": 1, "vocab_size": 600},
    "vae": {"block_out_channels": [32, 32, 32, 32], "layers_per_block": 1},
}
_WAN_EXPERT = {"num_layers": 4, "num_attention_heads": 4, "attention_head_dim": 64, "ffn_dim": 704, "text_dim": 128}
_MID_WAN = {
    **dict.fromkeys(("transformer", "transformer_2"), _WAN_EXPERT),
    "text_encoder": _MID_FLUX["text_encoder_2"],
    "vae": {"base_dim": 4, "num_res_blocks": 1},
}
_SIZES = {"mid": _MID, "mid-flux": _MID_FLUX, "mid-wan": _MID_WAN, "thin": _THIN}


def architecture(family: str) -> dict[str, Component]:
    """The first that the family has published."""
    return next(iter(built_in_families()[family].published.values()))


def skeleton(family: str, folder: Path) -> dict[str, Component]:
    write_skeleton(built_in_families()[family], architecture(family), folder)
    return architecture(family)


def _write_model(workload: Workload) -> None:
    import diffusers
    import transformers

    torch.manual_seed(0)
    partial = workload.model.with_suffix(".partial")
    for name, (library, class_name, _) in skeleton(workload.family, partial).items():
        kind = getattr(diffusers if library == "diffusers" else transformers, class_name)
        changes = _SIZES.get(workload.name, {}).get(name, {})
        if library == "diffusers":
            model = kind.from_config(kind.load_config(partial / name) | changes)
        else:
            model = kind(kind.config_class.from_pretrained(partial / name, **changes))
        model.save_pretrained(partial / name)
    partial.rename(workload.model)
