"""Prepares this rank's share of each global batch, in worker processes that run ahead of the step."""

import copy
import errno
import gc
import os
import pickle
import signal
import time
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from trainer.data.order import Slot
from trainer.distributed.signals import STOP_SIGNALS, exit_with_parent
from trainer.distributed.world import World
from trainer.errors import RunError, some_of
from trainer.torch_internals import tree_map

_MOST_WORKERS_A_DEVICE = 8
_EXIT_SECONDS = 0.5  # a dying worker's sockets close before its exit status can be read
_SHARED_MEMORY_ADVICE = (
    "/dev/shm is probably full. Enlarge it (docker run --shm-size=8g), or lower data.workers: 0 needs none of it."
)
Batch = dict[str, Any]
"""Tensors, and in a task of one's own any other values."""
WEIGHT = "sample_weight"
"""The batch entry that is 1 for a real sample and 0 for padding."""
COUNT = "loss_count"
"""An optional batch entry: how many things, such as tokens, the loss of a sample is a sum over."""


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], values: Any) -> Any:
    """Also those inside a tokenizer's `BatchEncoding`, which torch does not take for a dict."""

    def mapped(value: Any) -> Any:
        if isinstance(value, UserDict):
            value = copy.copy(value)
            value.data = map_tensors(function, value.data)
        return function(value) if isinstance(value, torch.Tensor) else value

    return tree_map(mapped, values)


def start_worker(index: int) -> None:
    gc.freeze()  # freeing the rank's garbage could call CUDA, which a forked process must not
    # Schedulers signal every process of a job, and the rank needs its workers until it has saved.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    exit_with_parent(os.getppid())


def worker_count(setting: int | str, world: World) -> int:
    """For `auto`, one for each core of this rank but the one that runs the steps."""
    if isinstance(setting, int):
        return setting
    return max(1, min(world.cores - 1, _MOST_WORKERS_A_DEVICE * world.dims.local_devices))


@dataclass
class _Pickled:
    """Arrives in the rank as the object that it holds."""

    content: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.content,)


def pickled(batch: Any) -> _Pickled | RunError:
    """Moves a batch to shared memory. The queue's thread would, but it drops a batch that fails, and the rank hangs."""
    try:
        return _Pickled(bytes(ForkingPickler.dumps(batch)))
    except (OSError, RuntimeError, pickle.PickleError, TypeError, AttributeError) as error:
        advice = _SHARED_MEMORY_ADVICE if "</torch_" in str(error) else "data.workers=0 loads without workers."
        return RunError(f"A data loader worker could not hand over its batch: {str(error).rstrip('.')}. {advice}")


def _worker_died(exit_code: int, rank: int) -> RunError:
    how = f"was killed by signal {-exit_code} ({signal.strsignal(-exit_code)})" if exit_code < 0 else None
    advice = {
        -signal.SIGKILL: "The host has probably run out of memory. Lower data.workers, or give the job more memory.",
        -signal.SIGBUS: _SHARED_MEMORY_ADVICE,
    }.get(exit_code, "With data.workers=0 the rank loads its own data, which may show the cause.")
    return RunError(f"A data loader worker of rank {rank} {how or f'exited with status {exit_code}'}. {advice}")


def _ignore_signal(*_: object) -> None:
    """With SIG_IGN, the kernel would discard the exit statuses of children."""


def _next_batch(batches: Iterator[Any], workers: Sequence[BaseProcess], rank: int) -> Any:
    """None at the end. Only this wait notices a dead worker.

    torch's own SIGCHLD handler raises wherever the rank happens to be, such as inside a save or a finalizer.
    """

    def raise_if_any_failed(*_: object) -> None:
        for worker in workers:
            if worker.exitcode:
                raise _worker_died(worker.exitcode, rank)

    try:
        signal.signal(signal.SIGCHLD, raise_if_any_failed)  # a worker that dies in mid-message would block the read
        raise_if_any_failed()
        return next(batches, None)
    except (OSError, EOFError, RuntimeError):
        time.sleep(_EXIT_SECONDS)
        for worker in workers:
            if worker.exitcode is not None:
                raise _worker_died(worker.exitcode, rank) from None
        raise
    finally:
        signal.signal(signal.SIGCHLD, _ignore_signal)


def from_workers(loader: DataLoader, rank: int) -> Iterator[Any]:
    """Starts them at once."""
    try:
        batches: Any = iter(loader)
    except (OSError, RuntimeError) as error:
        is_full = isinstance(error, OSError) and error.errno == errno.ENOSPC  # the queues' locks are in /dev/shm
        advice = _SHARED_MEMORY_ADVICE if is_full else "Lower data.workers: 0 loads without workers."
        raise RunError(f"Rank {rank} could not start its data loader workers: {error}. {advice}") from None
    signal.signal(signal.SIGCHLD, _ignore_signal)
    return iter(lambda: _next_batch(batches, batches._workers, rank), None)


@dataclass
class GlobalBatch:
    slots: list[Slot]
    rows: int
    """The most that a micro-batch has."""
    micro_batches: list[Batch]
    """This rank's share."""
    redrawn: dict[str, list[Batch]] = field(default_factory=dict)
    """The same samples with other random numbers, by the name of the phase that asked for them."""

    def pin_memory(self) -> "GlobalBatch":
        def pinned(batches: list[Batch]) -> list[Batch]:
            return map_tensors(torch.Tensor.pin_memory, batches)

        redrawn = {phase: pinned(batches) for phase, batches in self.redrawn.items()}
        return GlobalBatch(self.slots, self.rows, pinned(self.micro_batches), redrawn)


Prepare = Callable[[Slot], Batch]
Collate = Callable[[list[Batch]], Batch]


def stack_samples(samples: list[Batch]) -> Batch:
    """Tensors, arrays and numbers become one tensor, also in a dict of tensors. Any other values become a list."""
    if unlike := [sample for sample in samples if sample.keys() != samples[0].keys()]:
        raise RunError(f"One sample has {some_of(list(samples[0]))}, and another {some_of(list(unlike[0]))}.")
    return {key: _stacked(key, [sample[key] for sample in samples]) for key in samples[0]}


def _stacked(key: str, values: list[Any]) -> Any:
    if all(isinstance(value, Mapping) and value and all(map(torch.is_tensor, value.values())) for value in values):
        return stack_samples(values)  # such as a tokenizer's output
    if all(isinstance(value, int | float) for value in values) and max(map(abs, values)) < 2**63:
        return torch.tensor(values, dtype=torch.float64 if any(isinstance(each, float) for each in values) else None)
    if not all(
        torch.is_tensor(v) or (isinstance(v, np.ndarray | np.generic) and v.dtype.kind in "biufc") for v in values
    ):
        return values
    if len(shapes := {tuple(value.shape) for value in values}) > 1:
        raise RunError(
            f"The samples' '{key}' has the shapes {some_of(sorted(shapes), 3)}. Pad it in the task's `prepare`, or "
            "give the task a `collate`."
        )
    return torch.stack([value if torch.is_tensor(value) else torch.tensor(value) for value in values])


class _Shares(Dataset):
    def __init__(
        self, prepare: Prepare, rows: int, world: World, collate: Collate, redraws: Mapping[str, Prepare]
    ) -> None:
        self._prepare, self._rows, self._world = prepare, rows, world
        self._collate, self._redraws = collate, redraws

    def __getitem__(self, slots: list[Slot]) -> GlobalBatch | RunError:
        shares = self._world.dims.share(slots, self._rows)
        try:
            redrawn = {phase: self._batches(shares, prepare) for phase, prepare in self._redraws.items()}
            sent = [replace(slot, item=None) for slot in slots] if slots[0].bookmark else slots
            return GlobalBatch(sent, self._rows, self._batches(shares, self._prepare), redrawn)
        except RunError as error:
            return error  # raised in a worker, it would come back wrapped in a traceback

    def _batches(self, shares: list[list[tuple[Slot, bool]]], prepare: Prepare) -> list[Batch]:
        return [
            dict(self._collate([self._prepared(prepare, slot) for slot, _ in rows]))
            | {WEIGHT: torch.tensor([float(is_real) for _, is_real in rows])}
            for rows in shares
        ]

    def _prepared(self, prepare: Prepare, slot: Slot) -> Batch:
        self._world.watchdog.tick()  # a large batch of slow samples is not a stall
        return prepare(slot)


def _unchanged(batch: Any) -> Any:
    return batch


def load_batches(
    batches: Iterable[list[Slot]],
    prepare: Prepare,
    rows: int,
    workers: int,
    world: World,
    collate: Collate = stack_samples,
    redraws: Mapping[str, Prepare] | None = None,
) -> Iterator[GlobalBatch]:
    loader = DataLoader(
        _Shares(prepare, rows, world, collate, redraws or {}),
        sampler=batches,
        batch_size=None,
        collate_fn=cast(Any, pickled) if workers else _unchanged,
        num_workers=workers,
        prefetch_factor=1 if workers > 2 else None,  # each batch that is ready takes shared memory
        worker_init_fn=start_worker,
        multiprocessing_context="fork" if workers else None,
        pin_memory=world.device.type == "cuda",
        generator=torch.Generator(),  # or the loader would draw from the generator that dropout uses
    )
    return map(_unless_error, from_workers(loader, world.rank) if workers else loader)


class _Ahead(IterableDataset):
    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self._batches
        except RunError as error:
            yield error


def shared_out(batches: Iterable[list[Slot]], rows: int, workers: int, world: World) -> Iterator[list[Slot]]:
    """For slots that carry their items. Only rank 0 reads `batches`, in a worker if it may have any.

    Every rank must take its batches at the same time, so all need the same number of workers.
    """
    read: Iterator[list[Slot]] = iter(batches)
    if world.is_main and workers:
        options = {"worker_init_fn": start_worker, "multiprocessing_context": "fork", "generator": torch.Generator()}
        loader = DataLoader(_Ahead(read), None, collate_fn=cast(Any, pickled), num_workers=1, **cast(Any, options))
        read = map(_unless_error, from_workers(loader, world.rank))

    def share_of(rank: int, slots: list[Slot]) -> list[Slot]:
        shares = world.dims.share(slots, rows, rank)
        own = {slot.position for share in shares for slot, _ in share}
        return [slot if slot.position in own else replace(slot, item=None) for slot in slots]

    def next_batch() -> list[Slot] | None:
        slots = next(read, None) if world.is_main else None
        return world.scatter([slots and share_of(rank, slots) for rank in range(world.size)])

    return iter(next_batch, None)


def _unless_error(batch: Any) -> Any:
    if isinstance(batch, RunError):
        raise batch
    return batch
