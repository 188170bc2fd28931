"""Turns a checkpoint into a folder that stock libraries load. One process, one output shard in memory at a time."""

import functools
import json
import math
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError
from safetensors.torch import save_file

from trainer.checkpoint import objects
from trainer.checkpoint.dcp_storage import Reader, reported
from trainer.checkpoint.manifest import content_digest
from trainer.checkpoint.store import CheckpointStore
from trainer.checkpoint.tensors import result_key, stored_tensors
from trainer.checkpoint.upgrade import upgrade_export_marker
from trainer.config.paths import paths_read, refuse_to_write_inputs
from trainer.config.schema import Config
from trainer.errors import RunError
from trainer.export.folder import CARD, ExportFolder, hide_arguments, model_card
from trainer.export.kohya import NEVER_ROUNDED, kohya_files, kohya_metadata, kohya_tensors
from trainer.export.single_file import write_single_files
from trainer.families.base import Adapters, Pipeline
from trainer.families.diffusers_folder import DiffusersFolder
from trainer.families.settings import ExportConfig
from trainer.models.lora import LoraSpec
from trainer.models.settings import NEW_TOKENS
from trainer.models.spec import EXTRA_STATE_FILE, ModelSpec, WeightReader
from trainer.reporting.console import Console
from trainer.reporting.run_folder import RunFolder
from trainer.runs.identity import check_base, follow_checkpoint
from trainer.runs.state import RunState, read_state
from trainer.sharding.modules import EXTRA_STATE, base_name, persistent_buffers
from trainer.sharding.precision import TORCH_DTYPES
from trainer.sharding.state_rules import TASK, entries_of
from trainer.storage.files import EXPORT_MARKER, refuse_in_the_way
from trainer.storage.folders import Folder

_NO_PART_OF_THE_FILES = ("every_checkpoint", "push_to_hub", "private")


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


def _marker(checkpoint: Folder, state: RunState, options: ExportConfig) -> dict[str, Any]:
    own = {key: value for key, value in vars(options).items() if key not in _NO_PART_OF_THE_FILES}
    return {"step": state.progress.step, "checkpoint": content_digest(checkpoint), **own}


def is_current(folder: Path, checkpoint: Folder, state: RunState, options: ExportConfig) -> bool:
    wanted, found = _marker(checkpoint, state, options), ExportFolder(folder, ()).marker()
    if found.pop("files", None) is None and options.push_to_hub:  # an upload goes by that list
        return False
    return upgrade_export_marker(found, wanted["checkpoint"]) == wanted


def checked_folder(folder: Path, config: Config, *, is_of_run: bool) -> ExportFolder:
    has_adapters = any(model.mode == "lora" for model in config.models.values())
    target = ExportFolder(folder, config.models)
    target.check(adapters=has_adapters, single_file=config.export.single_file, is_of_run=is_of_run)
    return target


def export(
    checkpoint: Folder,
    state: RunState,
    pipeline: Pipeline,
    target: ExportFolder,
    *,
    allow_changes: bool,
    only_adapters: bool = False,
) -> None:
    """Replaces an earlier export only once the new one is whole."""
    options, advice = pipeline.config.export, " The checkpoint is whole; export it with `python -m trainer export`."
    check_base(state.identity, pipeline, allow_changes=allow_changes)
    follow_checkpoint(pipeline.specs, checkpoint, state.identity.whole_models)
    pipeline.follow_adapters(state.identity.config.models)
    hide_arguments(pipeline)
    with reported(f"Cannot export to {target.path}", advice), target.staged() as stage:
        _write_all(_Saved(checkpoint, options), state, pipeline, stage, only_adapters=only_adapters)
        files = sorted(file.relative_to(stage).as_posix() for file in stage.rglob("*") if file.is_file())
        marker = _marker(checkpoint, state, options) | {"files": files}
        (stage / EXPORT_MARKER).write_text(json.dumps(marker, indent=1) + "\n")
        check_base(state.identity, pipeline, allow_changes=allow_changes)  # it may have been replaced meanwhile


class _Saved:
    """The tensors of a checkpoint, with averages in place of the weights that have one."""

    def __init__(self, checkpoint: Folder, options: ExportConfig) -> None:
        self._checkpoint, self.options = checkpoint, options
        self.tensors = stored_tensors(checkpoint)
        packed = self.load({objects.KEY: torch.uint8})[objects.KEY] if objects.KEY in self.tensors else None
        self._objects = {} if packed is None else objects.unpack(packed, torch.device("cpu"))

    def names(self, model: str) -> list[str]:
        """Of a frozen model, the checkpoint holds only what forward passes have changed."""
        return entries_of(model, self.tensors)

    def extra_state(self, model: str) -> dict[str, Any]:
        """The entries of its `state_dict` that are no tensors."""
        names = [name for name in entries_of(model, self._objects) if model == TASK or name.endswith(EXTRA_STATE)]
        return {name: self._objects[f"{model}.{name}"] for name in names}

    def key(self, model: str, name: str) -> str | None:
        return result_key(self.tensors, model, name, averaged=self.options.ema)

    def dtype(self, natural: torch.dtype) -> torch.dtype:
        return TORCH_DTYPES[self.options.dtype] if self.options.dtype and natural.is_floating_point else natural

    def entry(self, name: str, key: str, shape_in_base: tuple[int, ...] | None = None) -> _Entry:
        """A scalar is trained as one row, and a buffer may have grown."""
        stored = self.tensors[key]
        shape = tuple(stored.size)
        if shape_in_base is not None and math.prod(shape_in_base) == math.prod(shape):
            shape = shape_in_base
        return _Entry(name, shape, self.dtype(stored.properties.dtype), key)

    def load(self, dtypes: Mapping[str, torch.dtype]) -> dict[str, torch.Tensor]:
        tensors = {key: torch.empty(self.tensors[key].size, dtype=dtype) for key, dtype in dtypes.items()}
        dcp.load(tensors, storage_reader=Reader(self._checkpoint), no_dist=True)
        return tensors

    def adapter(self, model: str, spec: LoraSpec) -> dict[str, torch.Tensor]:
        """All that training has changed."""
        empty = spec.build_empty()
        keys = {name: key for name, _ in empty.named_parameters() if (key := self.key(model, name))}
        loaded = self.load(dict.fromkeys(keys.values(), torch.float32))
        buffers = [name for name in self.names(model) if name not in keys]
        return {name: loaded[key] for name, key in keys.items()} | self._changed_buffers(model, spec.base, buffers)

    def _changed_buffers(self, model: str, base: ModelSpec, names: list[str]) -> dict[str, torch.Tensor]:
        """Such as batch statistics."""
        if not (keys := {name: key for name in names if (key := self.key(model, name))}):
            return {}
        before = base.build_empty()
        WeightReader(base, before).load_buffers(before)
        now = self.load({key: self.tensors[key].properties.dtype for key in keys.values()})
        start = persistent_buffers(before)
        return {
            name: now[key]
            for name, key in keys.items()
            if base_name(name) not in start or not torch.equal(now[key], start[base_name(name)].to(now[key].dtype))
        }


def _write_all(saved: _Saved, state: RunState, pipeline: Pipeline, folder: Path, *, only_adapters: bool) -> None:
    exported = {name: spec for name, spec in pipeline.specs.items() if pipeline.config.models[name].export}
    adapters = {name: saved.adapter(name, spec) for name, spec in exported.items() if isinstance(spec, LoraSpec)}
    if not only_adapters:
        _write_models(saved, state, pipeline, adapters, folder)
    if only_adapters or not saved.options.merge_lora:
        _write_adapters(saved, state, pipeline, adapters, folder)
    _write_tokens(saved, pipeline, folder)
    if not only_adapters:
        pipeline.finish_export(folder)
    _write_objects(saved, exported, folder)
    (folder / CARD).write_text(model_card(state, pipeline, saved.options, folder), encoding="utf-8")
    for file in folder.rglob("*.safetensors"):  # safetensors makes its files private to their owner
        shutil.copymode(folder / CARD, file)


def _write_models(saved: _Saved, state: RunState, pipeline: Pipeline, adapters: Adapters, folder: Path) -> None:
    identity, merged = state.identity, pipeline.merges_adapters
    frozen = [name for name in pipeline.specs if name not in identity.saved_models]
    with_state = [name for name in frozen if saved.names(name) or saved.extra_state(name)]
    changed = [*(identity.saved_models if merged else identity.whole_models), *with_state]
    for name in pipeline.start_export(folder, changed):
        if not pipeline.config.models[name].export:
            continue
        spec = pipeline.specs[name]
        own_names = WeightReader(spec, spec.build_empty()).own_name if saved.names(name) else {}
        read_base: Callable[[str], torch.Tensor] = spec.weights.read
        if merged and isinstance(spec, LoraSpec):
            read_base = functools.partial(_read_merged, spec, own_names, adapters[name])
        # The export has the tensor names of the base, so whatever read the base reads the export.
        entries = []
        for stored, shape in spec.weights.shapes.items():
            is_adapted = own_names.get(stored, "").endswith(".base_layer.weight")
            key = saved.key(name, own_names[stored]) if stored in own_names and not is_adapted else None
            from_base = _Entry(stored, shape, saved.dtype(spec.weights.dtype(stored)), None)
            entries.append(saved.entry(stored, key, shape) if key else from_base)
        for own in entries_of(name, state.progress.changed_state):  # such as a buffer that was None
            if own not in own_names.values() and (key := saved.key(name, own)):
                entries.append(saved.entry(base_name(own), key))
        _write_model(spec, entries, read_base, saved, folder / name)
        spec.weights.release()
    if saved.options.single_file and isinstance(pipeline, DiffusersFolder):
        write_single_files(pipeline, folder, changed)


def _write_objects(saved: _Saved, models: Iterable[str], folder: Path) -> None:
    """safetensors cannot hold them."""
    if of_task := saved.extra_state(TASK):
        torch.save(of_task, folder / "task_state.pt")
    for name in models:
        if extra_state := saved.extra_state(name):
            (own := folder / (name if (folder / name).exists() else f"{name}_lora")).mkdir(exist_ok=True)
            torch.save(extra_state, own / EXTRA_STATE_FILE)


def _write_adapters(saved: _Saved, state: RunState, pipeline: Pipeline, adapters: Adapters, folder: Path) -> None:
    def cast(tensors: Mapping[str, torch.Tensor], prefix: str = "") -> dict[str, torch.Tensor]:
        return {name: _finite(prefix + name, tensor, saved.dtype(tensor.dtype)) for name, tensor in tensors.items()}

    try:
        pipeline.export_adapters(folder, {model: cast(own, f"{model}.") for model, own in adapters.items()})
    except SafetensorError as error:
        raise RunError(f"Cannot write the adapters: {error}. The checkpoint is whole.") from None
    if not isinstance(pipeline, DiffusersFolder):
        return
    for file, specs in kohya_files(pipeline).items():
        if tensors := kohya_tensors(pipeline, adapters, specs):
            exact = {name: tensor for name, tensor in tensors.items() if name.endswith(NEVER_ROUNDED)}
            _save(cast(tensors) | exact, folder / file, kohya_metadata(pipeline, state, specs))


def _write_tokens(saved: _Saved, pipeline: Pipeline, folder: Path) -> None:
    if not pipeline.new_tokens:
        return
    weights = pipeline.specs[NEW_TOKENS].weights
    vectors = {}
    for name in weights.shapes:
        key = saved.key(NEW_TOKENS, name)
        exact = saved.load({key: torch.float32})[key] if key else weights.read(name)
        vectors[name] = _finite(f"{NEW_TOKENS}.{name}", exact, saved.dtype(exact.dtype))
    for file, tensors in pipeline.new_tokens.files(vectors).items():
        (folder / file).parent.mkdir(exist_ok=True)
        _save(tensors, folder / file)


def _save(tensors: dict[str, torch.Tensor], file: Path, metadata: dict[str, str] | None = None) -> None:
    try:
        save_file(tensors, file, metadata=metadata or {"format": "pt"})
    except SafetensorError as error:
        raise RunError(f"Cannot write {file}: {error}. The checkpoint is whole.") from None


def _is_finite(tensor: torch.Tensor) -> bool:
    return not tensor.is_floating_point() or tensor.itemsize < 2 or bool(tensor.isfinite().all())


def _finite(name: str, exact: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if not _is_finite(exact):
        raise RunError(
            f"{name} is not finite in the checkpoint, so nothing is exported. The checkpoint stays. "
            "Export an earlier one with `python -m trainer export RUN_DIR --step N`, or use lower learning rates."
        )
    if not _is_finite(cast := exact.to(dtype)):
        raise RunError(
            f"{name} overflows {str(dtype).removeprefix('torch.')}, so nothing is exported. The checkpoint is whole: "
            "export it with `python -m trainer export RUN_DIR --dtype bf16`, or fp32."
        )
    return cast


def _read_merged(
    spec: LoraSpec, own_names: dict[str, str], adapter: Mapping[str, torch.Tensor], name: str
) -> torch.Tensor:
    own = own_names.get(name, "")
    return spec.merge(own, adapter[own] if own in adapter else spec.weights.read(name), adapter)


def _shards(entries: list[_Entry], limit: float, joins_previous: Callable[[str], bool]) -> Iterator[list[_Entry]]:
    shard: list[_Entry] = []
    size = 0
    for entry in entries:
        if shard and size + entry.size > limit and not joins_previous(entry.name):
            yield shard
            shard, size = [], 0
        shard.append(entry)
        size += entry.size
    yield shard


def _write_model(
    spec: ModelSpec, entries: list[_Entry], read_base: Callable[[str], torch.Tensor], saved: _Saved, folder: Path
) -> None:
    folder.mkdir()
    largest = max(entries, key=lambda entry: entry.size, default=None)  # a helper may have no weights
    spec.export_config(folder, largest.dtype if largest else torch.float32)
    stem = spec.weights.stem
    shards = list(_shards(entries, saved.options.shard_megabytes * 1e6, spec.weights.joins_previous))
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"{stem}-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else f"{stem}.safetensors"
        weight_map |= dict.fromkeys(_write_shard(shard, spec, read_base, saved, folder / file), file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(entry.size for entry in entries)}, "weight_map": weight_map}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _write_shard(
    shard: list[_Entry], spec: ModelSpec, read_base: Callable[[str], torch.Tensor], saved: _Saved, file: Path
) -> list[str]:
    """Returns the names in the file."""
    trained = saved.load({entry.checkpoint_key: entry.dtype for entry in shard if entry.checkpoint_key})
    tensors, taken = {}, set()
    for entry in shard:
        key = entry.checkpoint_key
        tensor = trained[key].reshape(entry.shape) if key else read_base(entry.name).to(entry.dtype)
        if not _is_finite(tensor):
            exact = saved.load({key: torch.float32})[key].reshape(entry.shape) if key else read_base(entry.name)
            # A mask's infinities are no fault: those of the base, or of a buffer that has been made or has grown since.
            is_in_base = spec.weights.shapes.get(entry.name) == entry.shape
            expected = ~spec.weights.read(entry.name).float().isfinite() if is_in_base else exact.isinf()
            _finite(f"{file.parent.name}.{entry.name}", exact.float().masked_fill(expected, 0), entry.dtype)
        tensors[entry.name] = tensor.clone() if key and key in taken else tensor  # a tied weight that is stored twice
        taken.add(key)
    tensors = spec.weights.as_stored(tensors)
    _save(tensors, file)
    return list(tensors)


class LoraExports:
    """For one rank alone."""

    def __init__(self, pipeline: Pipeline, folder: RunFolder, store: CheckpointStore, console: Console) -> None:
        self._pipeline, self._folder, self._store, self._console = pipeline, folder.loras, store, console

    def check(self) -> None:
        config = self._pipeline.config
        refuse_to_write_inputs([self._folder], paths_read(config), "Set another output_dir.")
        if self._folder.exists() and not self._folder.is_dir():
            refuse_in_the_way([self._folder], "set another output_dir")
        if whole := [name for name in config.trained_models if name not in config.add_on_models]:
            self._console.warn(f"export.every_checkpoint leaves out what is trained whole: {', '.join(whole)}.")

    def write(self, step: int) -> None:
        """A failure stops the run, which would otherwise prune the checkpoint. A resume tries again."""
        checkpoint, config = self._store.path(step), self._pipeline.config
        state, target = read_state(checkpoint), ExportFolder(self._folder / f"step-{step:08d}", config.models)
        if is_current(target.path, checkpoint, state, config.export):
            return
        try:
            target.check(adapters=True, single_file=False, is_of_run=True)
            with torch.random.fork_rng(devices=[]):  # building a model draws from the generator that dropout uses
                allowed = config.checkpoint.allow_changes
                export(checkpoint, state, self._pipeline, target, allow_changes=allowed, only_adapters=True)
        except RunError as error:
            raise type(error)(f"The LoRA of step {step} is not exported: {error}") from None
