"""A GGUF file, of which the `gguf` package dequantises the rows that are asked for."""

import math
import re
import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import gguf
import numpy as np
import torch
import xxhash

from trainer.errors import InputError
from trainer.models.original_names import renamed
from trainer.models.weights import Weights, copy_of_rows

_Type, _Value = gguf.GGMLQuantizationType, gguf.GGUFValueType
_FLOATS = {_Type.F32: torch.float32, _Type.F16: torch.float16, _Type.BF16: torch.bfloat16}
_TRUE_SHAPE = "comfy.gguf.orig_shape."
"""ComfyUI-GGUF stores a tensor in another shape if its rows are no whole number of blocks."""
_VISION_TOWER = {
    r"^v\.patch_embd\.weight.*": "visual.patch_embed.proj.weight",
    r"^v\.post_ln": "visual.merger.ln_q",
    r"^mm\.": "visual.merger.mlp.",
    r"^v\.blk": "visual.blocks",
    r"attn_[qkv]\.": "attn.qkv.",
    "attn_out": "attn.proj",
    r"ffn_(\w+)": r"mlp.\1_proj",
    r"\.ln(\d)": r".norm\1",
}


class _Tensor(NamedTuple):
    kind: gguf.GGMLQuantizationType
    shape: tuple[int, ...]
    offset: int

    def bytes_of(self, elements: int) -> int:
        block_elements, block_bytes = gguf.GGML_QUANT_SIZES[self.kind]
        return elements // block_elements * block_bytes


class GgufFile(Weights):
    stem, decoding = "model", "gguf"

    def __init__(self, file: Path) -> None:
        self.files = [file]
        try:
            with file.open("rb") as opened:
                self.metadata, self._tensors, self._start = _read_header(opened)
        except (OSError, ValueError, KeyError, struct.error) as error:
            raise InputError(f"{file} is not a whole GGUF file, or is of a newer kind: {error}") from None
        if self.metadata.get(gguf.Keys.Split.LLM_KV_SPLIT_COUNT, 1) > 1:
            raise InputError(f"{file} is one of several parts. Join them with `llama-gguf-split --merge`.")
        self.shapes = {}
        for name, tensor in self._tensors.items():
            self.shapes[name] = tuple(self.metadata.get(_TRUE_SHAPE + name, tensor.shape))
            if math.prod(self.shapes[name]) != math.prod(tensor.shape):
                raise InputError(f"{file} is damaged: {name} cannot have the shape {list(self.shapes[name])}.")
            if self._start + tensor.offset + tensor.bytes_of(math.prod(tensor.shape)) > file.stat().st_size:
                raise InputError(f"{file} is not a whole GGUF file: it ends before {name} does. Download it again.")

    @property
    def architecture(self) -> str:
        return self.metadata.get(gguf.Keys.General.ARCHITECTURE, "")

    def dtype(self, name: str) -> torch.dtype:
        return _FLOATS.get(self._tensors[name].kind, torch.float32)

    def read(self, name: str, rows: slice | None = None) -> torch.Tensor:
        tensor, shape = self._tensors[name], self.shapes[name]
        first, last, _ = (rows or slice(None)).indices(shape[0] if shape else 1)
        row = math.prod(shape[1:])
        wanted = (max(last - first, 0), *shape[1:]) if shape else ()
        if not math.prod(wanted):
            return torch.empty(wanted, dtype=self.dtype(name))
        # Blocks run along the last stored axis, so whole lines of that are read.
        width = tensor.shape[-1] if tensor.shape else 1
        first_line, skipped = divmod(first * row, width)
        lines = math.ceil(last * row / width) - first_line
        line_bytes = tensor.bytes_of(width)
        offset = self._start + tensor.offset + first_line * line_bytes
        stored = np.fromfile(self.files[0], np.uint8, count=lines * line_bytes, offset=offset)
        values = self._dequantised(name, stored.reshape(lines, line_bytes)).flatten()
        return values[skipped : skipped + math.prod(wanted)].reshape(wanted)

    def _dequantised(self, name: str, lines: np.ndarray) -> torch.Tensor:
        kind = self._tensors[name].kind
        if kind in _FLOATS:
            return torch.from_numpy(lines).view(_FLOATS[kind])
        try:
            return torch.from_numpy(gguf.dequantize(lines, kind))
        except NotImplementedError:
            raise InputError(f"{self.files[0]} holds {name} as {kind.name}, which cannot be read here.") from None

    def fingerprint(self) -> str:
        """Of the stored bytes: dequantising a large model takes minutes."""
        digest = xxhash.xxh3_128()
        for name, tensor in sorted(self._tensors.items()):
            digest.update(f"{name} {tensor.kind.name} {list(self.shapes[name])}".encode())
            count = tensor.bytes_of(math.prod(tensor.shape))
            digest.update(np.fromfile(self.files[0], np.uint8, count=count, offset=self._start + tensor.offset).data)
        return digest.hexdigest()


class WithVisionTower(GgufFile):
    """Qwen2.5-VL, whose vision tower llama.cpp keeps in a second file. The tower has its published names here."""

    def __init__(self, file: Path) -> None:
        super().__init__(file)
        self._tower = GgufFile(_tower_beside(file))
        self.files = [file, *self._tower.files]
        self._parts: dict[str, list[str]] = {}
        for stored in sorted(self._tower.shapes, key=lambda name: (".attn_q." not in name, name)):
            self._parts.setdefault(renamed(stored, _VISION_TOWER), []).append(stored)
        for name, parts in self._parts.items():
            empty = [torch.empty(self._tower.shapes[part], device="meta") for part in parts]
            self.shapes[name] = tuple(_joined(name, empty).shape)

    def dtype(self, name: str) -> torch.dtype:
        return self._tower.dtype(self._parts[name][0]) if name in self._parts else super().dtype(name)

    def read(self, name: str, rows: slice | None = None) -> torch.Tensor:
        if name not in self._parts:
            return super().read(name, rows)
        parts = [self._tower.read(part).to(self.dtype(name)) for part in self._parts[name]]
        return copy_of_rows(_joined(name, parts), rows)

    def fingerprint(self) -> str:
        return super().fingerprint() + self._tower.fingerprint()


def _joined(name: str, parts: list[torch.Tensor]) -> torch.Tensor:
    """The patch embedding is stored as one kernel for each of its two frames."""
    return torch.stack(parts, 2) if "patch_embed" in name else torch.cat(parts)


def _tower_beside(file: Path) -> Path:
    """As ComfyUI-GGUF finds it: by the model's name, without that of its quantisation."""
    model = re.sub(r"[-_.](ud-)?(i?q\d\w*|b?f\d\d)$", "", file.stem, flags=re.IGNORECASE)
    others = (each for each in sorted(file.parent.glob("*.gguf")) if "mmproj" in each.name.lower())
    found = [each for each in others if model.lower() in each.name.lower()]
    if len(found) != 1:
        raise InputError(
            f"{file} has no vision tower, and this family shows it images. Keep one file such as "
            f"{model}-mmproj-BF16.gguf beside it; there are {len(found)}."
        )
    return found[0]


def _read_header(file: BinaryIO) -> tuple[dict[str, Any], dict[str, _Tensor], int]:
    """The metadata, the tensors, and where their data starts.

    `gguf.GGUFReader` makes several arrays for each word of a vocabulary, which is too slow for a text encoder's.
    """
    size = Path(file.name).stat().st_size

    def take(count: int) -> bytes:
        if file.tell() + count > size:
            raise ValueError("it ends inside its header")
        return file.read(count)

    def numbers(layout: str) -> tuple[int, ...]:
        return struct.unpack(f"<{layout}", take(struct.calcsize(f"<{layout}")))

    def text() -> str:
        return take(*numbers("Q")).decode(errors="replace")

    def values(kind: gguf.GGUFValueType, count: int) -> list[Any]:
        if kind == _Value.STRING:
            return [text() for _ in range(count)]
        if kind == _Value.ARRAY:
            return [values(_Value(*numbers("I")), *numbers("Q")) for _ in range(count)]
        dtype = np.dtype(gguf.GGUFReader.gguf_scalar_to_np[kind])
        return np.frombuffer(take(count * dtype.itemsize), dtype).tolist()

    magic, version, tensor_count, field_count = numbers("IIQQ")
    if magic != gguf.GGUF_MAGIC or version not in (2, 3):
        raise ValueError("it does not start as a little-endian file of version 2 or 3 does")
    metadata = {text(): values(_Value(*numbers("I")), 1)[0] for _ in range(field_count)}
    tensors = {}
    for _ in range(tensor_count):
        name, (axes,) = text(), numbers("I")
        shape = numbers(f"{axes}Q")[::-1]
        kind, offset = numbers("IQ")
        tensors[name] = _Tensor(_Type(kind), shape, offset)
    alignment = metadata.get(gguf.Keys.General.ALIGNMENT) or gguf.GGUF_DEFAULT_ALIGNMENT
    return metadata, tensors, math.ceil(file.tell() / alignment) * alignment
