"""SD3's transformer, whose table of position embeddings has 906 MB in SD3.5 medium and never changes."""

import dataclasses
from typing import Any

import torch
from torch import nn

from trainer.models.pretrained import DiffusersSpec

_TABLE = "pos_embed.pos_embed"


class Sd3TransformerSpec(DiffusersSpec):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.traits = dataclasses.replace(self.traits, constant_buffers=(_TABLE,))

    def _stores_table(self) -> bool:
        """As whatever diffusers has saved does. This does not download the weights to find out."""
        is_persistent = bool(self.config.get("pos_embed_max_size", True))
        return is_persistent and ("weights" not in vars(self) or _TABLE in self.weights.shapes)

    def construct(self) -> nn.Module:
        """diffusers would compute the table, in four times its size, only for the stored one to replace it."""
        if not self._stores_table():
            return super().construct()
        with torch.device("meta"):
            model: Any = super().construct()
        model.pos_embed.pos_embed = torch.empty(model.get_buffer(_TABLE).shape)  # takes no memory until it is filled
        return model
