"""Fills the caches of frozen encoders, with all ranks, before the models that train are loaded."""

import gc
import itertools
from collections.abc import Collection, Iterator, Sequence

import torch

from trainer.config.schema import Config
from trainer.data.cache import Cache, CacheInput, Encoding, MemoryCache
from trainer.data.loader import WEIGHT, Batch, load_batches, stack_samples
from trainer.data.order import single_pass
from trainer.distributed.world import World
from trainer.errors import InputError
from trainer.fields import AUTO
from trainer.reporting.console import Console
from trainer.runs.identity import encoder_identity
from trainer.runs.state import Identity
from trainer.sharding.engine import Engine
from trainer.storage.files import digest
from trainer.tasks.base import SampleRequest, Task
from trainer.training.assembly import make_blueprint, micro_batch_rows, model_dtypes
from trainer.training.sampling import evaluating

_FORMAT = 1
INPUTS_AT_ONCE = 100_000
"""Each takes about 1 kB on every rank."""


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
    return make_blueprint(task, world, task.models(), saved, encodings, changed_state, trains=False).shard()


def fill_cache(encoding: Encoding, identity: Identity, task: Task, world: World, console: Console) -> Cache:
    config, model = identity.config, encoding.model
    dtype = model_dtypes(config, task.pipeline, model, world, checkpointed=False).compute
    made_by = digest(f"{_FORMAT} {encoder_identity(identity, model)} {dtype} {encoding.settings}")
    cache = Cache(config.data.cache_root / "encoded" / f"{model}-{made_by}")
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
