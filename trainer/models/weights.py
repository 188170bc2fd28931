"""Base weights, read one slice at a time."""

import functools
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open

from trainer.errors import InputError

_FALLBACK_VARIANTS = (None, "fp16", "bf16")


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


class Weights(ABC):
    """The base weights of one model, under the names that they are stored with."""

    stem: str
    """What its stock loader calls the weight file."""
    files: Sequence[Path] = ()
    """Those that hold all of it, if any do."""

    @property
    @abstractmethod
    def shapes(self) -> dict[str, tuple[int, ...]]: ...

    @abstractmethod
    def read(self, name: str, rows: slice | None = None) -> torch.Tensor: ...

    def release(self) -> None:  # noqa: B027 (files hold no memory)
        """Frees what can be made again."""

    def dtype(self, name: str) -> torch.dtype:
        return self.read(name, slice(0, 1)).dtype

    def numel(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def fingerprint(self) -> str:
        """Depends on the tensors alone, so it survives moving the files or splitting them another way."""
        digest = xxhash.xxh3_128()
        for name in sorted(self.shapes):
            tensor = self.read(name)
            digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()


class WeightFiles(Weights):
    """In one safetensors file or several."""

    def __init__(self, folder: Path, stem: str, variant: str | None = None) -> None:
        self.stem = stem
        self.files = files = find_files(folder, stem, variant)
        if not files:
            pickles = " Pickled .bin weights are not read: save the model again with save_pretrained."
            hint = pickles if any(folder.glob("*.bin")) else ""
            raise InputError(f"{folder} has no {file_patterns(stem, variant)[0]}.{hint}")
        by_file = {file: read_header(file)[0] for file in files}
        self._files = {name: file for file, shapes in by_file.items() for name in shapes}
        self._shapes = {name: by_file[file][name] for name, file in self._files.items()}

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self._shapes

    def read(self, name: str, rows: slice | None = None) -> torch.Tensor:
        # Opened for each tensor: pages of a mapped file count as this process's memory until it is closed.
        with safe_open(self._files[name], "pt") as opened:
            if rows is None or not self._shapes[name]:
                return opened.get_tensor(name).clone()
            return opened.get_slice(name)[rows].clone()


class MadeWeights(Weights):
    """Those of a new module, made on the host when they are first needed. `recipe` says how, for the fingerprint."""

    def __init__(self, make: Callable[[], dict[str, torch.Tensor]], stem: str, recipe: str | None) -> None:
        self._make, self.stem, self._recipe = functools.cache(make), stem, recipe

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(tensor.shape) for name, tensor in self._make().items()}

    def read(self, name: str, rows: slice | None = None) -> torch.Tensor:
        tensor = self._make()[name]
        return (tensor[rows] if rows and tensor.ndim else tensor).clone()

    def release(self) -> None:
        self._make.cache_clear()

    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(self._recipe.encode()) if self._recipe else super().fingerprint()


def read_header(file: Path) -> tuple[dict[str, tuple[int, ...]], dict[str, str]]:
    """The shapes and the metadata of a safetensors file."""
    try:
        with safe_open(file, "pt") as opened:
            shapes = {name: tuple(opened.get_slice(name).get_shape()) for name in opened.keys()}  # noqa: SIM118
            return shapes, opened.metadata() or {}
    except (OSError, SafetensorError) as error:
        raise InputError(f"{file} is not a whole safetensors file: {error}") from None
