"""Weights that `torch.save` wrote. Only tensors are unpickled, so a file cannot run code."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from trainer.errors import InputError

_MOST_MAPPED_BYTES = 1 << 28


class PickleReader:
    """Keeps one file open. A file from before torch 1.6 cannot be mapped, and is then in memory as a whole."""

    def __init__(self) -> None:
        self.close()

    def close(self) -> None:
        self._file: Path | None = None
        self._tensors: dict[str, torch.Tensor] = {}
        self._mapped_bytes = 0

    def contents(self, file: Path) -> tuple[dict[str, tuple[int, ...]], dict[str, torch.dtype]]:
        tensors = _load(file).items()
        return {name: tuple(tensor.shape) for name, tensor in tensors}, {name: tensor.dtype for name, tensor in tensors}

    def read(self, file: Path, name: str, rows: slice | None) -> torch.Tensor:
        # Pages of a mapped file count as this process's memory until it is closed.
        if file != self._file or self._mapped_bytes > _MOST_MAPPED_BYTES:
            self.close()
            self._file, self._tensors, self._is_mapped = file, _load(file), zipfile.is_zipfile(file)
        whole = self._tensors[name].detach()
        tensor = (whole[rows] if rows and whole.ndim else whole).clone(memory_format=torch.contiguous_format)
        self._mapped_bytes += tensor.nbytes * self._is_mapped
        return tensor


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
