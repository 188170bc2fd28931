"""What frozen models compute before training: the cache's entries, and images that a task needs as data."""

import gc
import itertools
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import torch

from trainer.checkpoint.dcp_storage import reported
from trainer.checkpoint.tensors import Restorer
from trainer.config.schema import Config
from trainer.data.cache import Cache, CacheInput, Encoding, MemoryCache, evict
from trainer.data.loader import WEIGHT, Batch, load_batches, stack_samples
from trainer.data.order import single_pass
from trainer.distributed.world import World
from trainer.errors import InputError
from trainer.fields import AUTO
from trainer.reporting.console import Console
from trainer.runs.identity import encoder_identity
from trainer.runs.state import Identity
from trainer.sharding.engine import Engine
from trainer.storage.files import digest, refuse_in_the_way, write_atomically
from trainer.storage.folders import Folder
from trainer.tasks.base import SampleRequest, Task
from trainer.training.assembly import make_blueprint, micro_batch_rows, model_dtypes
from trainer.training.evaluation import evaluating, labelled, make_samples
from trainer.training.resume import Start, first_start

_FORMAT = 1
INPUTS_AT_ONCE = 100_000
"""Each takes about 1 kB on every rank."""
Name = tuple[str, ...]
"""The end of a file's path, which is the same on nodes that keep it in different places."""


def cacheable(
    task: Task, encodings: Sequence[Encoding], changing: Collection[str], console: Console | None = None
) -> list[Encoding]:
    """Those whose cache cannot change the result. `changing` models are not their base weights."""
    obstacles = {e.model: "it is trained" if e.model in changing else e.obstacle for e in encodings}
    reasons = [f"{model} cannot be cached: {obstacle}" for model, obstacle in obstacles.items() if obstacle]
    if len(reasons) == len(encodings) and task.config.data.cache is True:
        listing = "".join(f"\n  {reason}" for reason in reasons) or " this task has no encoder to cache."
        raise InputError(f"data.cache=true would change the result or do nothing:{listing}")
    for reason in reasons:
        (console or Console(enabled=False)).say(f"{reason}.")
    return [encoding for encoding in encodings if not obstacles[encoding.model]]


def may_cache(task: Task) -> bool:
    """`auto` leaves a user's own task alone: it may call an encoder in a way that no cache answers."""
    choice = task.config.data.cache
    return choice is True or (choice == AUTO and task.is_built_in)


def shard_for_samples(
    task: Task, requests: Sequence[SampleRequest], saved: Collection[str], changed_state: Collection[str], world: World
) -> Engine:
    """The text encoders run first and alone, since a run that caches may have no room for all its models.

    The `saved` models are left empty, for a checkpoint.
    """
    encodings = task.encodings([], requests) if may_cache(task) and task.has_stock_samples else []
    encodings = [each for each in encodings if each.parts is None and not each.obstacle and each.model not in saved]
    for encoding in encodings:
        engine, cache = make_blueprint(task, world, [encoding.model]).shard(), MemoryCache()
        with evaluating(engine):
            for entry in {entry.key: entry for entry in encoding.inputs()}.values():
                batch = stack_samples([entry.load()] * world.dims.local_devices)
                cache.write(entry.key, _encoded(encoding, engine, batch)[0])
        task.pipeline.caches[encoding.model] = cache
        del engine
        gc.collect()
    called = task.models()
    blueprint = make_blueprint(task, world, called, saved, cached=encodings, changed_state=changed_state, trains=False)
    return blueprint.shard()


def fill_caches(encodings: Sequence[Encoding], identity: Identity, task: Task, world: World, console: Console) -> None:
    """Others' entries give way only afterwards, since one of them may turn out to be this run's too."""
    for encoding in encodings:
        task.pipeline.caches[encoding.model] = _fill_cache(encoding, identity, task, world, console)
    config = identity.config.data
    kept = world.from_node_main(lambda: evict(config)) if encodings else 0
    if kept > config.cache_megabytes * 1e6:
        console.warn(
            f"The cache holds {kept / 1e6:,.1f} MB that are in use, more than data.cache_megabytes="
            f"{config.cache_megabytes:g}. A later run that caches removes what is then unused."
        )


def _fill_cache(encoding: Encoding, identity: Identity, task: Task, world: World, console: Console) -> Cache:
    config, model = identity.config, encoding.model
    dtype = model_dtypes(config, task.pipeline, model, world, checkpointed=False).compute
    made_by = digest(f"{_FORMAT} {encoder_identity(identity, model)} {dtype} {encoding.settings}")
    cache = Cache(config.data.cache_root / "encoded" / f"{model}-{made_by}")
    _make_folder(cache.folder, "data.cache_dir")  # on every rank, since each node may have a disk of its own
    # A network disk that lags counts as several, which is safe.
    is_shared = not world.ranks_not_sharing(cache.folder, "data.cache_dir")
    engine, total, encoded = None, 0, 0
    for count, missing in _missing_inputs(encoding, cache, world, is_shared):
        total, encoded = total + count, encoded + len(missing)
        if missing:
            engine = engine or make_blueprint(task, world, [model]).shard()
            with console.progress(f"caching {model}", 0, len(missing)) as update:
                for done in _encode(encoding, missing, cache, config, engine, is_shared):
                    update(done, "")
    if engine:
        del engine
        gc.collect()  # the sharded encoder is a reference cycle, and training needs its memory
    console.say(f"{model}: {total - encoded} of {total} output(s) were cached, in {cache.folder}")
    return cache


def _make_folder(folder: Path, what: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{what}: cannot write to {folder}: {error.strerror}.") from None


def _missing_inputs(
    encoding: Encoding, cache: Cache, world: World, is_shared: bool
) -> Iterator[tuple[int, list[CacheInput]]]:
    """For each stretch of the inputs, how many differ, and those that some disk lacks."""
    # Another run may be filling the same cache, so one rank of each disk decides what is missing there.
    looks = world.is_main if is_shared else not world.local_rank
    with world.watchdog.patient():
        entries = iter(encoding.inputs())
    while True:
        with world.watchdog.patient():
            inputs = list({entry.key: entry for entry in itertools.islice(entries, INPUTS_AT_ONCE)}.values())
            if looks:
                cache.lease(entry.key for entry in inputs)
            lacking = [index for index, entry in enumerate(inputs) if entry.key not in cache] if looks else []
            missing = sorted({index for own in world.gather(lacking) for index in own})
        if not inputs:
            return
        yield len(inputs), [inputs[index] for index in missing]


def _encode(
    encoding: Encoding, inputs: list[CacheInput], cache: Cache, config: Config, engine: Engine, is_shared: bool
) -> Iterator[int]:
    """Yields the count so far. Any rank may train on any sample, so on separate disks each node keeps every output."""
    world, done = engine.world, 0
    rows = micro_batch_rows(config.train, world)
    batches = single_pass((entry.shape for entry in inputs), rows * world.dims.data_size)
    with evaluating(engine):
        for batch in load_batches(batches, lambda slot: inputs[slot.index].load(), rows, config.data.workers, world):
            [share], [micro_batch] = world.dims.share(batch.slots, rows), batch.micro_batches
            outputs = zip(share, _encoded(encoding, engine, micro_batch), strict=True)
            made = {slot.index: tensors for (slot, is_real), tensors in outputs if is_real}
            if not is_shared:
                shares = world.gather(made)[world.local_rank :: world.local_size]
                made = {index: tensors for own in shares for index, tensors in own.items()}
            for index, tensors in made.items():
                _store(cache, encoding.model, inputs[index], tensors)
            done += len(batch.slots)
            yield done
            world.watchdog.tick()
    world.barrier()


def _encoded(encoding: Encoding, engine: Engine, batch: Batch) -> list[Batch]:
    """Each row's outputs, on the host."""
    on_device = {key: engine.runtime.to_device(value) for key, value in batch.items() if key != WEIGHT}
    outputs = {key: engine.runtime.to_host(value) for key, value in engine.run(encoding.encode, on_device).items()}
    return [
        {key: value[row].clone(memory_format=torch.contiguous_format) for key, value in outputs.items()}
        for row in range(len(next(iter(batch.values()))))
    ]


def _store(cache: Cache, model: str, entry: CacheInput, tensors: dict[str, torch.Tensor]) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise InputError(f"{model} gives values that are not finite for {entry.name}. Try models.{model}.dtype=fp32.")
    cache.write(entry.key, tensors)


def generate_missing_images(
    task: Task, world: World, console: Console, start: Start, stored: Folder | None = None
) -> None:
    """Each node ends up with the same files, whether or not they share a disk.

    A node that has replaced a lost one takes copies, from another node or from `stored`, since a new image could differ
    by rounding.
    """
    task.progress_bar = console.progress
    own = world.from_node_main(task.missing_images)
    wanted = {_name(file): (file, request) for each in world.gather(own) for file, request in each.items()}
    files = {_name(file): file for file in list(own)[world.local_rank :: world.local_size]}
    for folder in {file.parent for file in own}:
        _make_folder(folder, "The folder for generated images")
    held = [name for name, (file, _) in wanted.items() if file not in own and not world.local_rank and file.is_file()]
    for name, holder in {name: rank for rank, names in enumerate(world.gather(held)) for name in names}.items():
        file, _ = wanted.pop(name)
        _write(files.get(name), world.gather(file.read_bytes() if world.rank == holder else b"")[holder])
    if wanted and stored:
        with world.watchdog.patient(), reported(f"Cannot read {stored}"):
            for name, kept in world.from_main(lambda: _kept_in(stored, wanted)).items():
                del wanted[name]
                if name in files:
                    _write(files[name], (stored / name[0]).read(kept))
            world.barrier()
    if wanted:
        console.say(f"Generating {len(wanted)} image(s) in {next(iter(wanted.values()))[0].parent}")
        requests = {name: request for name, (_, request) in wanted.items()}
        for name, content in _generate(requests, task, world, console, first_start(start, task.config)):
            if stored and world.is_main:
                with reported(f"Cannot write to {stored}"):
                    (stored / name[0]).overwrite(f"{name[1]}.{len(content)}", content)
            _write(files.get(name), content)
        task.pipeline.caches.clear()
        gc.collect()  # the sharded models are a reference cycle, and training needs their memory
    world.barrier()


def _name(file: Path) -> Name:
    return file.parts[-2:]


def _kept_in(stored: Folder, names: Collection[Name]) -> dict[Name, str]:
    """The size in its name tells a whole file from one that a kill has cut."""
    whole = {
        (folder, kept.removesuffix(f".{size}")): kept
        for folder in {name[0] for name in names}
        for kept, size in (stored / folder).list().sizes.items()
    }
    return {name: whole[name] for name in names if name in whole}


def _generate(
    wanted: dict[Name, SampleRequest], task: Task, world: World, console: Console, first: Start
) -> Iterator[tuple[Name, bytes]]:
    from trainer.reporting.grids import as_png

    changed = first.state.progress.changed_state if first.state else []
    engine = shard_for_samples(task, list(wanted.values()), first.saved_models, changed, world)
    if first.checkpoint:
        with world.watchdog.patient():
            restorer = Restorer(engine, first.checkpoint, {})
            restorer.load_changed_state(with_task=False)
            for name, saved_as in first.weights_of.items():
                restorer.load_weights(name, saved_as=saved_as)
    rows = micro_batch_rows(task.config.train, world)
    names, at_once = list(wanted), rows * world.dims.data_size
    with console.progress("generating", 0, len(names)) as update:
        for start in range(0, len(names), at_once):
            requests = [wanted[name] for name in names[start : start + at_once]]
            _, images = labelled(requests, make_samples(task, engine, requests, rows))
            yield from zip(names[start:], map(as_png, images), strict=False)
            update(start + len(requests), "")


def _write(file: Path | None, content: bytes) -> None:
    """Another node on the same disk may have been first."""
    if not file:
        return
    is_in_the_way = os.path.lexists(file) and not (file.is_file() and file.read_bytes() == content)
    refuse_in_the_way([file] if is_in_the_way else [], "use another folder")
    write_atomically(file, content)
