"""A new ControlNet, which starts as a copy of the first half of a UNet."""

import math
from pathlib import Path
from typing import Any

import torch
from diffusers import ControlNetModel

from trainer.models.new_modules import seeded_weights
from trainer.models.pretrained import DiffusersSpec, LoadableSpec, stock_loading_lines
from trainer.models.reader import WeightReader
from trainer.models.spec import ModelSpec
from trainer.models.weights import MadeWeights, Weights
from trainer.sharding.blocks import Traits

_EMBEDDING_WIDTHS = (16, 32, 96, 256)


class NewControlNet(LoadableSpec):
    is_new = True

    def __init__(self, unet: ModelSpec, downscale: int, seed: int, traits: Traits) -> None:
        self._unet, self._downscale, self._seed = unet, downscale, seed
        self.origin, self.traits = f"a copy of {unet.origin}", traits

    def find_weights(self) -> Weights:
        return MadeWeights(self._start, DiffusersSpec.stem, recipe="ControlNet from the UNet")

    def construct(self) -> Any:
        # Each width after the first halves the conditioning image, which must end at the size of the latents.
        widths = _EMBEDDING_WIDTHS[: int(math.log2(self._downscale)) + 1]
        return ControlNetModel.from_unet(
            self._unet.build_empty(), conditioning_embedding_out_channels=widths, load_weights_from_unet=False
        )

    def _start(self) -> dict[str, torch.Tensor]:
        unet = WeightReader(self._unet, self._unet.build_empty())
        weights = seeded_weights(self.construct, self._seed, "controlnet")
        for name in weights.keys() & unet.stored_name.keys():
            weights[name].copy_(unet.read(name))
        return weights

    def export_config(self, folder: Path, dtype: torch.dtype) -> None:
        self.build_empty().save_config(folder)  # type: ignore[operator]

    def loading_lines(self, variable: str, path: str) -> list[str]:
        return stock_loading_lines("diffusers", "ControlNetModel", variable, path)
