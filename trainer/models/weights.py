"""Safetensors files, read one slice at a time."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open

from trainer.errors import InputError

_FALLBACK_VARIANTS = (None, "fp16", "bf16")


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    shape: tuple[int, ...]


def variants_to_try(variant: str | None) -> tuple[str | None, ...]:
    return (variant,) if variant else _FALLBACK_VARIANTS


def file_patterns(stem: str, variant: str | None) -> list[str]:
    """The single file, the index and the shards of one variant, as diffusers and transformers name them."""
    tag = f".{variant}" if variant else ""
    return [f"{stem}{tag}.safetensors", f"{stem}.safetensors.index{tag}.json", f"{stem}{tag}-*-of-?????.safetensors"]


def find_files(folder: Path, stem: str, variant: str | None) -> list[Path]:
    for candidate in variants_to_try(variant):
        single, index = (folder / name for name in file_patterns(stem, candidate)[:2])
        if index.is_file():
            return [folder / name for name in sorted(set(read_json(index).get("weight_map", {}).values()))]
        if single.is_file():
            return [single]
    return []


def read_json(file: Path) -> dict:
    try:
        return dict(json.loads(file.read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read {file}: {error}") from None


class WeightFiles:
    """The tensors of one model, in one file or several."""

    def __init__(self, folder: Path, stem: str, variant: str | None = None) -> None:
        self.folder, self.stem = folder, stem
        files = find_files(folder, stem, variant)
        if not files:
            pickles = " Pickled .bin weights are not read: save the model again with save_pretrained."
            hint = pickles if any(folder.glob("*.bin")) else ""
            raise InputError(f"{folder} has no {file_patterns(stem, variant)[0]}.{hint}")
        self.tensors: dict[str, StoredTensor] = {}
        for file in files:
            try:
                with safe_open(file, "pt") as opened:
                    for name in opened.keys():  # noqa: SIM118 (not a dict)
                        self.tensors[name] = StoredTensor(file, tuple(opened.get_slice(name).get_shape()))
            except (OSError, SafetensorError) as error:
                raise InputError(f"{file} is not a whole safetensors file: {error}") from None

    def read(self, name: str, rows: slice | None = None) -> torch.Tensor:
        # Opened for each tensor: pages of a mapped file count as this process's memory until it is closed.
        with safe_open(self.tensors[name].file, "pt") as opened:
            if rows is None or not self.tensors[name].shape:
                return opened.get_tensor(name).clone()
            return opened.get_slice(name)[rows].clone()

    def dtype(self, name: str) -> torch.dtype:
        return self.read(name, slice(0, 1)).dtype

    def numel(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors.values())

    def fingerprint(self) -> str:
        """Depends on the tensors alone, so it survives moving the files or splitting them another way."""
        digest = xxhash.xxh3_128()
        for name in sorted(self.tensors):
            tensor = self.read(name)
            digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()
