"""Weights that are stored in float8, alone or beside the scales that they were divided by."""

import json
import math
from collections.abc import Collection
from typing import Any

import torch

from trainer.errors import InputError, some_of
from trainer.models.weights import WeightFiles, Weights, refusal

_FORMATS = {"float8_e4m3fn", "float8_e5m2"}
_SCALES = ("scale_weight", "weight_scale", "weight_scale_inv")
"""Each multiplies its weight, whatever its name says."""
_OF_ACTIVATIONS = ("scale_input", "input_scale", "k_scale", "v_scale", "scaled_fp8")
"""These say only how a program that computes in float8 should round."""
_LAYER_FORMAT, _FILE_FORMATS = "comfy_quant", "_quantization_metadata"


def decoded(files: WeightFiles) -> Weights:
    has_float8 = any(_is_float8(files.dtype(name)) for name in files.shapes)
    return Float8Weights(files) if has_float8 else files


def _is_float8(dtype: torch.dtype) -> bool:
    return str(dtype).startswith(("torch.float8_e4", "torch.float8_e5"))


class Float8Weights(Weights):
    """The weights that the files stand for. An export holds those too: float8 would round a merged LoRA away."""

    def __init__(self, files: WeightFiles) -> None:
        self._stored, self.stem, self.files = files, files.stem, files.files
        self.metadata = files.metadata
        self._scales: dict[str, str] = {}
        spent = set()
        for name in files.shapes:
            leaf = name.rpartition(".")[2]
            weight = f"{name.removesuffix(leaf)}weight"
            is_of_float8 = weight in files.shapes and _is_float8(files.dtype(weight))
            if leaf in _SCALES and is_of_float8 and weight not in self._scales:
                self._scales[weight] = name
                self._block(weight)
            elif leaf == _LAYER_FORMAT:
                self._check_format(name, bytes(files.read(name).view(torch.uint8).flatten().tolist()))
            elif leaf in _SCALES and weight not in self._scales and files.read(name).float().eq(1).all():
                pass  # some tools give every layer a scale, also those that they leave in 16 bits
            elif leaf in _SCALES and weight not in files.shapes:
                raise refusal(self.files[0], f"{name}, which has no weight beside it,")
            elif leaf not in _OF_ACTIVATIONS:
                continue
            spent.add(name)
        self.shapes = {name: shape for name, shape in files.shapes.items() if name not in spent}
        self._check_metadata()
        self.decoding = "scaled" if self._scales else ""

    def _check_metadata(self) -> None:
        for key, text in self._stored.metadata.items():
            if key == _FILE_FORMATS:
                self._check_format(f"the metadata {key}", text, of_many_layers=True)
            elif not self._scales and ("quant" in key.lower() or "scale" in key.lower()):
                raise refusal(self.files[0], f"the metadata {key}")

    def _check_format(self, where: str, text: str | bytes, *, of_many_layers: bool = False) -> None:
        try:
            stated: Any = json.loads(text)
            layers = stated["layers"].values() if of_many_layers else [stated]
            unknown = [
                f"{key}={value}"
                for layer in layers
                for key, value in (layer if isinstance(layer, dict) else {"format": layer}).items()
                if key != "full_precision_matrix_mult" and not (key == "format" and value in _FORMATS)
            ]
        except (ValueError, TypeError, KeyError, AttributeError):
            unknown = ["not in ComfyUI's form"]
        if unknown:
            raise refusal(self.files[0], f"{where} ({unknown[0]})")

    def _block(self, weight: str) -> list[int]:
        """How many elements along each axis share a scale."""
        name, shape = self._scales[weight], self._stored.shapes[weight]
        counts, dtype = self._stored.shapes[name], self._stored.dtype(name)
        if math.prod(counts) == 1:
            counts = (1,) * len(shape)
        elif counts == shape[:1]:
            counts += (1,) * (len(shape) - 1)
        block = [size // max(count, 1) for size, count in zip(shape, counts, strict=False)]
        # Blocks are powers of two. If the last one is cut short, the shapes do not tell their size.
        is_clear = len(counts) == len(shape) and all(
            count == 1 or (side * count == size and side.bit_count() == 1)
            for side, count, size in zip(block, counts, shape, strict=True)
        )
        if not (is_clear and dtype.is_floating_point and dtype.itemsize > 1):
            raise refusal(self.files[0], f"{name} ({list(self._stored.shapes[name])} of {dtype})")
        return block

    def read(self, name: str, rows: slice | None = None) -> torch.Tensor:
        tensor = self._stored.read(name, rows).to(self.dtype(name))
        if name not in self._scales:
            return tensor
        shape, block = self.shapes[name], self._block(name)
        counts = [size // side for size, side in zip(shape, block, strict=True)]
        scale = self._stored.read(self._scales[name]).float().reshape(counts)
        scale = scale[torch.arange(shape[0])[rows or slice(None)] // block[0]]
        for axis in (axis for axis in range(1, len(shape)) if counts[axis] > 1):
            scale = scale.repeat_interleave(block[axis], axis)
        return tensor.mul_(scale)

    def dtype(self, name: str) -> torch.dtype:
        """The smallest usual one that holds its values exactly."""
        if name in self._scales:
            return torch.float32
        return torch.bfloat16 if _is_float8(self._stored.dtype(name)) else self._stored.dtype(name)

    def check_unread(self, read: Collection[str], harmless: Collection[str]) -> None:
        """Scales may go by any name, so beside float8 weights that have none, every other tensor is suspect."""
        self._stored.check_unread(read, {*harmless, *self._stored.shapes.keys() - self.shapes.keys()})
        bare = [name for name in read if _is_float8(self._stored.dtype(name)) and name not in self._scales]
        unread = sorted(self.shapes.keys() - {*read, *harmless})
        if bare and unread:
            raise InputError(
                f"{self.files[0]} holds float8 weights, such as {bare[0]}, and {some_of(unread, 3)}, which the model "
                "has no place for, and which may be their scales. Use the model that they were made from."
            )

    def release(self) -> None:
        self._stored.release()

    def fingerprint(self) -> str:
        return self._stored.fingerprint()
