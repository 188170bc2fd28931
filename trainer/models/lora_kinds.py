"""The arithmetic of one layer's adapter, of any `lora.kind`: LoRA, DoRA, and LyCORIS's LoKr and LoHa."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

MAGNITUDE = "lora_magnitude_vector"
"""A DoRA's length of each row of the adapted weight."""
SCALED_NORM = "scaled_norm"
"""In place of the magnitude: the length of each row of the base weight, times the factor that the DoRA gives it."""
ZERO_AT_START = ("lora_B", "lokr_w1", "hada_w2_b")
"""One of these makes a new adapter change nothing. The change is proportional to it."""
_BY_OUTPUT = ("lora_B", MAGNITUDE, SCALED_NORM, "lokr_w1", "hada_w1_a", "hada_w2_a")
"""Each row of these belongs to one output of the layer, or for LoKr to a run of them."""
_SIGNS = {"lokr_w1": "lokr", "hada_w1_a": "loha", MAGNITUDE: "dora", SCALED_NORM: "dora"}


def row_norms(weight: Tensor) -> Tensor:
    return weight.flatten(1).float().norm(dim=1)


@dataclass(frozen=True)
class Adapter:
    """It adds a product of its matrices, times `alpha / rank`, to a weight whose first dimension is the outputs."""

    tensors: Mapping[str, Tensor]
    """By PEFT's names, such as `lora_A`."""
    rank: int
    alpha: float

    @property
    def kind(self) -> str:
        return next((kind for name, kind in _SIGNS.items() if name in self.tensors), "lora")

    def change(self) -> Tensor:
        """A matrix, also for a convolution."""
        own = {name: tensor.flatten(1) for name, tensor in self.tensors.items() if tensor.ndim > 1}
        if self.kind == "lokr":
            product = torch.kron(own["lokr_w1"].contiguous(), self.second_factor().contiguous())
        elif self.kind == "loha":
            product = (own["hada_w1_a"] @ own["hada_w1_b"]) * (own["hada_w2_a"] @ own["hada_w2_b"])
        else:
            product = own["lora_B"] @ own["lora_A"]
        return product * (self.alpha / self.rank)

    def second_factor(self) -> Tensor:
        """Of a LoKr. It is a whole matrix where one of this rank would be no smaller."""
        own = self.tensors
        return own["lokr_w2"].flatten(1) if "lokr_w2" in own else own["lokr_w2_a"] @ own["lokr_w2_b"]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the change. Raises a RuntimeError if the matrices do not fit each other."""
        on_meta = {name: tensor.to("meta") for name, tensor in self.tensors.items()}
        return tuple(replace(self, tensors=on_meta).change().shape)

    def _adapted_norms(self, weight: Tensor) -> Tensor:
        return row_norms(weight.flatten(1) + self.change())

    def magnitude(self, weight: Tensor) -> Tensor:
        """That of the DoRA which computes what this adapter does."""
        if MAGNITUDE in self.tensors:
            return self.tensors[MAGNITUDE].flatten()
        factors = self.tensors[SCALED_NORM] / row_norms(weight) if SCALED_NORM in self.tensors else 1
        return factors * self._adapted_norms(weight)

    def row_factors(self, weight: Tensor) -> Tensor:
        """What a DoRA multiplies each row by, once the change is added."""
        return self.magnitude(weight) / self._adapted_norms(weight)

    def merged_into(self, weight: Tensor) -> Tensor:
        merged = weight.flatten(1).float() + self.change()
        if self.kind == "dora":
            merged *= self.row_factors(weight)[:, None]
        return merged.reshape(weight.shape)

    # The same change in other forms

    def takes_rank(self, rank: int) -> bool:
        return rank == self.rank or ("lokr_w2" in self.tensors and rank > self.rank)

    def resized(self, rank: int, alpha: float) -> "Adapter":
        """`rank` is one that it takes."""
        if (rank, alpha) == (self.rank, self.alpha):
            return self
        name = next(name for name in ZERO_AT_START if name in self.tensors)
        rescaled = self.tensors[name] * (self.alpha * (rank / self.rank)) / alpha
        return Adapter({**self.tensors, name: rescaled}, rank, alpha)

    def with_halves_swapped(self) -> "Adapter":
        swapped = {name: own.roll(len(own) // 2, 0) for name, own in self.tensors.items() if name in _BY_OUTPUT}
        return replace(self, tensors={**self.tensors, **swapped})

    def split(self, rows: Sequence[int]) -> list["Adapter"]:
        """One for each layer of a fused one; not for a LoKr. They share the matrices of the inputs, unless each uses
        its own part of the rank alone."""
        if len(rows) == 1:
            return [self]
        count = len(rows)
        pieces = [dict(self.tensors) for _ in rows]
        for name in self.tensors.keys() & _BY_OUTPUT:
            for piece, own in zip(pieces, self.tensors[name].split(list(rows)), strict=True):
                piece[name] = own
        if "lora_B" in self.tensors and self.rank % count == 0:
            blocks = [piece["lora_B"].chunk(count, 1)[index] for index, piece in enumerate(pieces)]
            if torch.equal(torch.block_diag(*blocks), self.tensors["lora_B"]):
                parts = zip(pieces, self.tensors["lora_A"].chunk(count), blocks, strict=True)
                own_parts = [piece | {"lora_A": down, "lora_B": up} for piece, down, up in parts]
                return [Adapter(own, self.rank // count, self.alpha / count) for own in own_parts]
        return [replace(self, tensors=piece) for piece in pieces]


def fuse(layers: Sequence[Adapter]) -> Adapter:
    """The inverse of `split`, for plain LoRAs."""
    first = layers[0]
    down = torch.cat([layer.tensors["lora_A"] for layer in layers])
    ups = [layer.resized(layer.rank, first.alpha * (layer.rank / first.rank)).tensors["lora_B"] for layer in layers]
    alpha = first.alpha * (len(down) / first.rank)
    return Adapter({"lora_A": down, "lora_B": torch.block_diag(*ups)}, len(down), alpha)
