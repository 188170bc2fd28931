"""Turns a checkpoint into a folder that stock libraries load. One process, one output shard in memory at a time."""

import json
import math
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError
from safetensors.torch import save_file

from trainer.checkpoint.state import RunState
from trainer.checkpoint.tensors import reported, stored_tensors
from trainer.config.schema import ExportConfig
from trainer.errors import InputError, RunError
from trainer.files import sync
from trainer.models.reader import WeightReader
from trainer.models.spec import ModelSpec
from trainer.pipelines.base import Pipeline
from trainer.sharding.precision import TORCH_DTYPES

_MARKER = "trainer_export.json"


@dataclass(frozen=True)
class _Entry:
    """One tensor of the export."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    checkpoint_key: str | None
    """None for a tensor that comes from the base weights."""

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def _marker(state: RunState, options: ExportConfig) -> str:
    return json.dumps({"step": state.progress.step, **vars(options)}, indent=1) + "\n"


def is_current(folder: Path, state: RunState, options: ExportConfig) -> bool:
    return (folder / _MARKER).is_file() and (folder / _MARKER).read_text() == _marker(state, options)


def export(checkpoint: Path, state: RunState, pipeline: Pipeline, options: ExportConfig, folder: Path) -> None:
    """Replaces an earlier export only once the new one is whole, and never replaces anything else."""
    if folder.exists() and not (folder / _MARKER).is_file() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an export of fsdp-trainer. Choose another folder.")
    folder = folder.resolve()
    partial, replaced = folder.with_name(f".{folder.name}.partial"), folder.with_name(f".{folder.name}.replaced")
    try:
        with reported(
            f"Cannot export to {folder}", " The checkpoint is whole; export it with `python -m trainer export`."
        ):
            for leftover in (partial, replaced):
                shutil.rmtree(leftover, ignore_errors=True)
            partial.mkdir(parents=True)
            pipeline.export_shared_files(partial)
            for name, spec in pipeline.specs.items():
                entries = _entries(name, spec, checkpoint if name in state.identity.saved_models else None, options)
                _write_model(spec, entries, checkpoint, options, partial / name)
            (partial / _MARKER).write_text(_marker(state, options))
            for path in partial.rglob("*"):
                sync(path)
            if folder.exists():
                folder.rename(replaced)
            partial.rename(folder)
            shutil.rmtree(replaced, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _entries(model: str, spec: ModelSpec, checkpoint: Path | None, options: ExportConfig) -> list[_Entry]:
    """The export has the tensor names of the base, so whatever read the base reads the export."""
    saved = stored_tensors(checkpoint) if checkpoint else {}
    own_names = WeightReader(spec, spec.build_empty()).own_name if checkpoint else {}
    entries = []
    for name, base in spec.weights.tensors.items():
        key = f"{model}.{own_names.get(name)}"
        dtype = saved[key].properties.dtype if key in saved else spec.weights.dtype(name)
        if options.dtype and dtype.is_floating_point:
            dtype = TORCH_DTYPES[options.dtype]
        entries.append(_Entry(name, base.shape, dtype, key if key in saved else None))
    return entries


def _shards(entries: list[_Entry], limit: float) -> Iterator[list[_Entry]]:
    shard: list[_Entry] = []
    size = 0
    for entry in entries:
        if shard and size + entry.size > limit:
            yield shard
            shard, size = [], 0
        shard.append(entry)
        size += entry.size
    yield shard


def _write_model(spec: ModelSpec, entries: list[_Entry], checkpoint: Path, options: ExportConfig, folder: Path) -> None:
    folder.mkdir()
    spec.export_config(folder, max(entries, key=lambda entry: entry.size).dtype)
    shards, stem = list(_shards(entries, options.shard_megabytes * 1e6)), spec.weights.stem
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"{stem}-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else f"{stem}.safetensors"
        _write_shard(shard, spec.weights.read, checkpoint, folder / file)
        # safetensors makes its files private to their owner.
        shutil.copymode(folder / "config.json", folder / file)
        weight_map |= {entry.name: file for entry in shard}
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(entry.size for entry in entries)}, "weight_map": weight_map}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _write_shard(shard: list[_Entry], read_base: Callable[[str], torch.Tensor], checkpoint: Path, file: Path) -> None:
    tensors: dict[str, torch.Tensor] = {}
    trained: dict[str, torch.Tensor] = {}
    for entry in shard:
        if entry.checkpoint_key and entry.checkpoint_key not in trained:
            tensors[entry.name] = trained[entry.checkpoint_key] = torch.empty(entry.shape, dtype=entry.dtype)
        elif not entry.checkpoint_key:
            tensors[entry.name] = read_base(entry.name).to(entry.dtype)
    if trained:
        dcp.load(trained, checkpoint_id=checkpoint, no_dist=True)
    for entry in shard:
        if entry.checkpoint_key and entry.name not in tensors:  # a tied weight that the base stores twice
            tensors[entry.name] = trained[entry.checkpoint_key].clone()
    try:
        save_file(tensors, file, metadata={"format": "pt"})
    except SafetensorError as error:
        raise RunError(f"Cannot write {file}: {error}. The checkpoint is whole.") from None
