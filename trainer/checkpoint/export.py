"""Turns a checkpoint into a folder that stock libraries load. One process, one output shard in memory at a time."""

import functools
import json
import math
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError
from safetensors.torch import save_file

from trainer.checkpoint.model_card import model_card
from trainer.checkpoint.state import RunState
from trainer.checkpoint.tensors import average_key, reported, stored_tensors
from trainer.config.schema import ExportConfig
from trainer.errors import InputError, RunError
from trainer.files import sync
from trainer.models.reader import WeightReader
from trainer.models.spec import AdaptedSpec, ModelSpec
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
            _write_all(_Saved(checkpoint, options), state, pipeline, partial)
            (partial / _MARKER).write_text(_marker(state, options))
            for path in partial.rglob("*"):
                sync(path)
            if folder.exists():
                folder.rename(replaced)
            partial.rename(folder)
            shutil.rmtree(replaced, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


class _Saved:
    """The tensors of a checkpoint, with averages in place of the weights that have one."""

    def __init__(self, checkpoint: Path, options: ExportConfig) -> None:
        self._checkpoint, self.options = checkpoint, options
        self.tensors = stored_tensors(checkpoint)

    def key(self, model: str, name: str) -> str | None:
        keys = [average_key(model, name)] * self.options.ema + [f"{model}.{name}"]
        return next((key for key in keys if key in self.tensors), None)

    def dtype(self, natural: torch.dtype) -> torch.dtype:
        return TORCH_DTYPES[self.options.dtype] if self.options.dtype and natural.is_floating_point else natural

    def load(self, dtypes: Mapping[str, torch.dtype]) -> dict[str, torch.Tensor]:
        tensors = {key: torch.empty(self.tensors[key].size, dtype=dtype) for key, dtype in dtypes.items()}
        dcp.load(tensors, checkpoint_id=self._checkpoint, no_dist=True)
        return tensors

    def adapter(self, model: str, spec: ModelSpec) -> dict[str, torch.Tensor]:
        trained = [name for name, parameter in spec.build_empty().named_parameters() if parameter.requires_grad]
        keys = {name: str(self.key(model, name)) for name in trained}
        loaded = self.load(dict.fromkeys(keys.values(), torch.float32))
        return {name: loaded[key] for name, key in keys.items()}


def _write_all(saved: _Saved, state: RunState, pipeline: Pipeline, folder: Path) -> None:
    identity, options = state.identity, saved.options
    adapted = {name: spec for name, spec in pipeline.specs.items() if isinstance(spec, AdaptedSpec)}
    adapters = {name: saved.adapter(name, spec) for name, spec in adapted.items()}
    merged = pipeline.merges_adapters
    for name in pipeline.start_export(folder, identity.saved_models if merged else identity.whole_models):
        spec = pipeline.specs[name]
        own_names = WeightReader(spec, spec.build_empty()).own_name if name in identity.saved_models else {}
        read_base: Callable[[str], torch.Tensor] = spec.weights.read
        if merged and name in adapted:
            read_base = functools.partial(_read_merged, adapted[name], own_names, adapters[name])
        # The export has the tensor names of the base, so whatever read the base reads the export.
        entries = []
        for stored, shape in spec.weights.shapes.items():
            key = saved.key(name, own_names[stored]) if stored in own_names else None
            dtype = saved.dtype(saved.tensors[key].properties.dtype if key else spec.weights.dtype(stored))
            entries.append(_Entry(stored, shape, dtype, key))
        _write_model(spec, entries, read_base, saved, folder / name)
        spec.weights.release()
    if not merged:
        dtype = saved.dtype(torch.float32)
        pipeline.export_adapters(folder, {m: {k: v.to(dtype) for k, v in own.items()} for m, own in adapters.items()})
    pipeline.finish_export(folder)
    (folder / "README.md").write_text(model_card(state, pipeline, options, folder), encoding="utf-8")
    for file in folder.rglob("*.safetensors"):  # safetensors makes its files private to their owner
        shutil.copymode(folder / "README.md", file)


def _read_merged(
    spec: AdaptedSpec, own_names: dict[str, str], adapter: dict[str, torch.Tensor], name: str
) -> torch.Tensor:
    return spec.merge(own_names.get(name, ""), spec.weights.read(name), adapter)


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


def _write_model(
    spec: ModelSpec, entries: list[_Entry], read_base: Callable[[str], torch.Tensor], saved: _Saved, folder: Path
) -> None:
    folder.mkdir()
    spec.export_config(folder, max(entries, key=lambda entry: entry.size).dtype)
    shards, stem = list(_shards(entries, saved.options.shard_megabytes * 1e6)), spec.weights.stem
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"{stem}-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else f"{stem}.safetensors"
        _write_shard(shard, read_base, saved, folder / file)
        weight_map |= {entry.name: file for entry in shard}
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(entry.size for entry in entries)}, "weight_map": weight_map}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _write_shard(shard: list[_Entry], read_base: Callable[[str], torch.Tensor], saved: _Saved, file: Path) -> None:
    trained = saved.load({entry.checkpoint_key: entry.dtype for entry in shard if entry.checkpoint_key})
    tensors, taken = {}, set()
    for entry in shard:
        key = entry.checkpoint_key
        tensor = trained[key].reshape(entry.shape) if key else read_base(entry.name).to(entry.dtype)
        tensors[entry.name] = tensor.clone() if key and key in taken else tensor  # a tied weight that is stored twice
        taken.add(key)
    try:
        save_file(tensors, file, metadata={"format": "pt"})
    except SafetensorError as error:
        raise RunError(f"Cannot write {file}: {error}. The checkpoint is whole.") from None
