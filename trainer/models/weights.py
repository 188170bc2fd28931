"""Base weights, read one slice at a time."""

import functools
import json
import math
import pickle
import re
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open

from trainer.errors import InputError, some_of

_MOST_MAPPED_BYTES = 1 << 28  # pages of a mapped file count as this process's memory until it is closed
SAFETENSORS = (".safetensors", ".sft")
_FALLBACK_VARIANTS = (None, "fp16", "bf16")
_OPTIONAL_IN_A_LAYER = ("bias", "running_mean", "running_var", "num_batches_tracked", "_extra_state")
"""The stock loaders pass these over where a config has switched them off."""
_OF_QUANTISATION = re.compile(r"[._](scale|quant|absmax|zero)")
"""After the name of a parameter that is no layer's `weight`, such as that of fused experts."""


def copy_of_rows(tensor: torch.Tensor, rows: slice | None) -> torch.Tensor:
    return (tensor[rows] if rows and tensor.ndim else tensor).clone(memory_format=torch.contiguous_format)


def read_entries(file: Path) -> dict[str, Any]:
    """Tensors and plain values."""
    try:
        content = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError as error:
        if "not in the zipfile format" in str(error):
            raise InputError(
                f"{file} is damaged, or has the format from before torch 1.6, which torch {torch.__version__} cannot "
                "read safely. Use the model's safetensors, or load the file under torch 2.13 and save it again."
            ) from None
        raise InputError(
            f"{file} is damaged, or holds Python objects besides tensors. Those are not loaded, since they could run "
            "code. Save the model's state_dict() alone."
        ) from None
    except Exception as error:  # a cut or foreign file fails in whatever way its bytes lead to
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise InputError(f"{file} is not a whole file of PyTorch weights: {reason}") from None
    return content if isinstance(content, dict) else {}


def _load(file: Path) -> dict[str, torch.Tensor]:
    if not (tensors := {name: value for name, value in read_entries(file).items() if isinstance(value, torch.Tensor)}):
        raise InputError(f"{file} is not a state dict: it maps no name to a tensor. Save the model's state_dict().")
    return tensors


def file_patterns(stem: str, variant: str | None, *, pickled: bool = False) -> list[str]:
    """The single file, the index and the shards of one variant, as diffusers and transformers name them.

    The last two are how early versions of diffusers named the index and the shards of a variant.
    """
    tag, suffix = f".{variant}" if variant else "", "bin" if pickled else "safetensors"
    stem = "pytorch_model" if pickled and stem == "model" else stem
    patterns = [f"{stem}{tag}.{suffix}", f"{stem}.{suffix}.index{tag}.json", f"{stem}{tag}-*-of-?????.{suffix}"]
    return patterns + [f"{stem}.{suffix}{tag}.index.json", f"{stem}-*-of-?????{tag}.{suffix}"] * bool(variant)


def patterns_to_try(stem: str, variant: str | None) -> list[list[str]]:
    """The `file_patterns` of each form that the weights may have, the best first."""
    tags = [variant] if variant else _FALLBACK_VARIANTS
    return [file_patterns(stem, tag, pickled=pickled) for pickled in (False, True) for tag in tags]


def find_files(folder: Path, stem: str, variant: str | None) -> list[Path]:
    """On the hub, the indexes of all forms arrive with the configs, so an index counts most if its shards are there."""
    forms = []
    for single, *others in patterns_to_try(stem, variant):
        for index in (folder / name for name in others if name.endswith(".json") and (folder / name).is_file()):
            forms.append([folder / name for name in sorted(set(read_json(index).get("weight_map", {}).values()))])
        forms += [[folder / single]] * (folder / single).is_file()
    return next((files for files in forms if any(file.is_file() for file in files)), forms[0] if forms else [])


def read_json(file: Path) -> dict:
    try:
        return dict(json.loads(file.read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read {file}: {error}") from None


class Weights(ABC):
    """The base weights of one model, under the names that they are stored with."""

    shapes: dict[str, tuple[int, ...]]
    stem: str
    """What its stock loader calls the weight file."""
    files: Sequence[Path] = ()
    """Those that hold all of it, if any do."""
    needs_one_file = False
    """True if its stock loader could not read these tensors from several files."""
    decoding = ""
    """Tells these weights from others that the same files could be read as."""
    part = ""
    """Tells this model from others in the same files."""
    metadata: Mapping[str, Any] = MappingProxyType({})

    @abstractmethod
    def read(self, name: str, rows: slice | None = None) -> torch.Tensor: ...

    def release(self) -> None:  # noqa: B027 (files hold no memory)
        """Frees what can be made again."""

    def dtype(self, name: str) -> torch.dtype:
        return self.read(name, slice(0, 1)).dtype

    def check_unread(self, read: Collection[str], harmless: Collection[str]) -> None:  # noqa: B027 (only files have any)
        """Refuses a tensor that is neither `read` nor `harmless`, if it may change what those that are read mean."""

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

    def as_stored(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """For an export: turns tensors like those that `read` gives into what a file would hold."""
        return dict(tensors)

    def joins_previous(self, name: str) -> bool:
        """Whether an export must put this tensor in one file with the one before it in `shapes`."""
        return self.needs_one_file


class WeightsView(Weights):
    """Other weights as one model needs them. The files and the fingerprint remain theirs."""

    def __init__(self, base: Weights) -> None:
        self.base, self.stem, self.files = base, base.stem, base.files
        self.decoding, self.part = base.decoding, base.part
        self.shapes = {}
        self.stored_names: dict[str, str] = {}
        """Maps the model's own names to the names here."""

    def release(self) -> None:
        self.base.release()

    def sources(self, name: str) -> list[str]:
        """The tensors of `base` that this one is made from."""
        return [name]

    def dtype(self, name: str) -> torch.dtype:
        return self.base.dtype(self.sources(name)[0])

    def check_unread(self, read: Collection[str], harmless: Collection[str]) -> None:
        self.base.check_unread({source for name in read for source in self.sources(name)}, harmless)

    def fingerprint(self) -> str:
        return self.base.fingerprint()


class WeightFiles(Weights):
    """In one file or several, of safetensors or of `torch.save`. `folder` may also be the one file itself.

    Only tensors are unpickled, so a file cannot run code. One pickle is kept open. If it is from before torch 1.6, it
    cannot be mapped, and is then in memory as a whole.
    """

    def __init__(self, folder: Path, stem: str, variant: str | None = None) -> None:
        self.stem = stem
        self.files = files = [folder] if folder.is_file() else find_files(folder, stem, variant)
        if not files:
            usual, pickled = (file_patterns(stem, variant, pickled=pickled)[0] for pickled in (False, True))
            raise InputError(f"{folder} has no {usual} or {pickled}.")
        self._is_pickled = files[0].suffix not in SAFETENSORS
        self.release()
        self._files: dict[str, Path] = {}
        self.shapes = {}
        self._dtypes: dict[str, torch.dtype] = {}
        self.metadata: dict[str, str] = {}
        for file in files:
            if self._is_pickled:
                tensors = _load(file)
                shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
                dtypes = {name: tensor.dtype for name, tensor in tensors.items()}
                del tensors  # before the next file is loaded
            else:
                shapes, metadata = read_header(file)
                dtypes = _dtypes_in(file, shapes)
                self.metadata |= metadata
            self._files |= dict.fromkeys(shapes, file)
            self.shapes |= shapes
            self._dtypes |= dtypes

    def release(self) -> None:
        self._open_file: Path | None = None
        self._tensors: dict[str, torch.Tensor] = {}
        self._mapped_bytes = 0

    def read(self, name: str, rows: slice | None = None) -> torch.Tensor:
        if self._is_pickled:
            return self._read_pickled(self._files[name], name, rows)
        # Opened for each tensor: pages of a mapped file count as this process's memory until it is closed.
        with safe_open(self._files[name], "pt") as opened:
            if rows is None or not self.shapes[name]:
                return opened.get_tensor(name).clone()
            return opened.get_slice(name)[rows].clone()

    def _read_pickled(self, file: Path, name: str, rows: slice | None) -> torch.Tensor:
        if file != self._open_file or self._mapped_bytes > _MOST_MAPPED_BYTES:
            self.release()
            self._open_file, self._tensors, self._is_mapped = file, _load(file), zipfile.is_zipfile(file)
        tensor = copy_of_rows(self._tensors[name].detach(), rows)
        self._mapped_bytes += tensor.nbytes * self._is_mapped
        return tensor

    def dtype(self, name: str) -> torch.dtype:
        return self._dtypes[name]

    def check_unread(self, read: Collection[str], harmless: Collection[str]) -> None:
        refuse_unread(self, read, harmless)

    def fingerprint(self) -> str:
        try:
            return super().fingerprint()
        finally:
            self.release()


def refuse_unread(files: Weights, read: Collection[str], harmless: Collection[str]) -> None:
    """Files may hold more than a model needs, such as another head, but nothing more of a layer that it has."""
    layers = {name.removesuffix(".weight") for name in read if name.endswith(".weight")}
    parameters, suspects = set(read), []
    for name in files.shapes.keys() - parameters - set(harmless):
        layer, _, leaf = name.rpartition(".")
        is_in_layer = any(name[:at] in layers for at, letter in enumerate(name) if letter == ".")
        extends_name = any(name[: match.start()] in parameters for match in _OF_QUANTISATION.finditer(name))
        if (is_in_layer or extends_name) and not (layer in layers and leaf in _OPTIONAL_IN_A_LAYER):
            suspects.append(name)
    if suspects:
        raise refusal(files.files[0], some_of(sorted(suspects), 3))


def refusal(file: Path, what: str) -> InputError:
    return InputError(
        f"{file} holds quantised or adapted weights that cannot be read here: {what} would change what they mean. "
        "Use the model that they were made from, or save them merged and dequantised."
    )


class MadeWeights(Weights):
    """Those of a new module, made on the host when they are first needed. `recipe` says how, for the fingerprint."""

    def __init__(self, make: Callable[[], dict[str, torch.Tensor]], stem: str, recipe: str | None) -> None:
        self._make, self.stem, self._recipe = functools.cache(make), stem, recipe

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:  # type: ignore[override]
        return {name: tuple(tensor.shape) for name, tensor in self._make().items()}

    def read(self, name: str, rows: slice | None = None) -> torch.Tensor:
        return copy_of_rows(self._make()[name], rows)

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


def _dtypes_in(file: Path, names: Collection[str]) -> dict[str, torch.dtype]:
    """safetensors has its own names for them, so the smallest tensor of each kind is read."""
    with safe_open(file, "pt") as opened:
        by_size = sorted(names, key=lambda name: -math.prod(opened.get_slice(name).get_shape()))
        kinds = {name: opened.get_slice(name).get_dtype() for name in by_size}
        smallest = {kind: name for name, kind in kinds.items()}
        try:
            dtypes = {kind: opened.get_tensor(name).dtype for kind, name in smallest.items()}
        except (SafetensorError, RuntimeError) as error:
            raise InputError(f"{file} holds tensors that torch cannot read: {error}") from None
    return {name: dtypes[kind] for name, kind in kinds.items()}
