"""The file of a new token: its name, and reading its vectors back."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file

from trainer.errors import InputError, some_of
from trainer.models.settings import NEW_TOKENS
from trainer.models.weights import read_header

FOLDER = "embeddings"
_KEY = f"models.{NEW_TOKENS}.path"


def file_of(name: str) -> str:
    """Within an export. The UIs call a token by the name of its file."""
    plain = re.sub(r"[^\w-]+", "_", name).strip("_") or "token"
    return f"{FOLDER}/{plain}.safetensors"


def read_tokens(
    path: str, names: Sequence[str], widths: Mapping[str, int], keys: Mapping[str, str]
) -> list[dict[str, torch.Tensor]]:
    """For each token, its vectors by text encoder. `keys` name the encoders in a file, if there are several."""
    return [_read(_find(Path(path).expanduser(), name, len(names)), widths, keys) for name in names]


def _find(path: Path, name: str, count: int) -> Path:
    if path.is_file():
        if count > 1:
            raise InputError(f"{_KEY}: {path} is the file of one token. For {count} tokens, give their folder.")
        return path
    if not path.is_dir():
        raise InputError(f"{_KEY}: {path} does not exist.")
    own = Path(file_of(name))
    for file in (path / own, path / own.name):
        if file.is_file():
            return file
    raise InputError(f"{_KEY}: {path} has no {own.name} for the token '{name}'.")


def _read(file: Path, widths: Mapping[str, int], keys: Mapping[str, str]) -> dict[str, torch.Tensor]:
    shapes = read_header(file)[0]
    # With one encoder, programs differ in what they call the file's only tensor.
    stored = keys or dict.fromkeys(widths, next(iter(shapes), ""))
    if shapes.keys() != set(stored.values()):
        wanted = " and ".join(keys.values()) or "one tensor"
        raise InputError(f"{_KEY}: a token of this family is {wanted}, and {file} holds {some_of(sorted(shapes), 3)}.")
    tensors = load_file(file)
    for key, tensor in tensors.items():
        if not (tensor.is_floating_point() and tensor.float().isfinite().all()):
            raise InputError(f"{_KEY}: the {key} of {file} is quantised or not finite.")
    vectors = {encoder: torch.atleast_2d(tensors[key]).float() for encoder, key in stored.items()}
    count = max(1, *map(len, vectors.values()))
    for encoder, own in vectors.items():
        if own.shape != (count, widths[encoder]):
            raise InputError(
                f"{_KEY}: {file} is for another model. Its {stored[encoder]} has shape {list(own.shape)}, "
                f"and {encoder} needs {[count, widths[encoder]]}."
            )
    return vectors
