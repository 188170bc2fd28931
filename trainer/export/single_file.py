"""`export.single_file`: the exported models again, under their original names, as ComfyUI loads them."""

import functools
import json
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

import torch

from trainer.families.diffusers_folder import DiffusersFolder
from trainer.families.single_file import marks
from trainer.models.original_names import open_clip_layout, original_layout
from trainer.models.pretrained import PretrainedSpec
from trainer.models.weights import WeightFiles, read_json
from trainer.sharding.modules import canonical_names

SINGLE_FILE = "single_file.safetensors"
SINGLE_FILES = re.compile(r"single_file(_(transformer|text_encoder|image_encoder|vae)(_\d)?)?\.safetensors")
_DTYPE_NAMES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.int64: "I64", torch.int32: "I32", torch.uint8: "U8", torch.bool: "BOOL"},
}
_COMFYUI_FOLDERS = {"vae": "vae", "text": "text_encoders", "image": "clip_vision"}


class _Tensor(NamedTuple):
    """One that is made only when it is written."""

    empty: torch.Tensor
    """On the meta device."""
    make: Callable[[], torch.Tensor]


def _file_of(pipeline: DiffusersFolder, name: str) -> str:
    is_in_main_file = pipeline.all_in_one_prefixes() or name == pipeline.denoisers[0]
    return SINGLE_FILE if is_in_main_file else SINGLE_FILE.replace(".", f"_{name}.")


def write_single_files(pipeline: DiffusersFolder, folder: Path, changed: Collection[str]) -> None:
    """From the diffusers pipeline in `folder`, and into it: the denoisers, and the other models that have changed."""
    scheduler = read_json(folder / "scheduler" / "scheduler_config.json")
    mark = _Tensor(torch.zeros(0, device="meta"), lambda: torch.zeros(0))
    files = {SINGLE_FILE: dict.fromkeys(marks(scheduler, pipeline.model_config(pipeline.denoiser)), mark)}
    prefixes = pipeline.all_in_one_prefixes()
    for name in pipeline.traits:
        if name in prefixes or name in pipeline.denoisers or name in changed:
            tensors = _under_original_names(pipeline, name, folder / name, prefixes.get(name, ""))
            files.setdefault(_file_of(pipeline, name), {}).update(tensors)
    for file, tensors in files.items():
        _write(folder / file, tensors)


def _under_original_names(pipeline: DiffusersFolder, name: str, folder: Path, prefix: str) -> dict[str, _Tensor]:
    """A tied tensor is written under its first name."""
    spec = pipeline.bases[name]
    assert isinstance(spec, PretrainedSpec)
    model, weights = spec.build_empty(), WeightFiles(folder, spec.stem)
    is_open_clip = prefix.endswith(".model.")
    layout = open_clip_layout(model) if is_open_clip else original_layout(model, pipeline.originals_of(spec))
    canonical = canonical_names(model)
    exported = {canonical[own]: stored for own, stored in spec.stored_names(model).items() if own in canonical}

    def joined(name: str, read: Callable[[str], torch.Tensor]) -> torch.Tensor:
        return layout[name].to_file([read(exported[part]) for part in layout[name].parts])

    def empty(stored: str) -> torch.Tensor:
        return torch.empty(weights.shapes[stored], dtype=weights.dtype(stored), device="meta")

    return {
        prefix + name: _Tensor(joined(name, empty), functools.partial(joined, name, weights.read))
        for name, original in layout.items()
        if original.parts[0] in exported
    }


def _write(file: Path, tensors: dict[str, _Tensor]) -> None:
    """As safetensors, whose own writer needs all tensors in memory at once. The widest come first, for alignment."""
    names = sorted(tensors, key=lambda name: -tensors[name].empty.itemsize)
    header: dict[str, dict] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name in names:
        empty = tensors[name].empty
        span = [offset, offset + empty.nbytes]
        header[name] = {"dtype": _DTYPE_NAMES[empty.dtype], "shape": list(empty.shape), "data_offsets": span}
        offset += empty.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as opened:
        opened.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            opened.write(tensors[name].make().contiguous().reshape(-1).view(torch.uint8).numpy().data)


def comfyui_notes(pipeline: DiffusersFolder, folder: Path) -> list[str]:
    """For the model card of an export that has single files."""
    if pipeline.all_in_one_prefixes():
        return [f"`{SINGLE_FILE}` goes into ComfyUI's `models/checkpoints`.", *pipeline.comfyui_notes()]
    notes = []
    for name in pipeline.traits:
        file, place = _file_of(pipeline, name), _COMFYUI_FOLDERS.get(name.partition("_")[0], "diffusion_models")
        if (folder / file).is_file():
            notes.append(f"`{file}` is the {name}, and goes into ComfyUI's `models/{place}`.")
    return notes + pipeline.comfyui_notes()
