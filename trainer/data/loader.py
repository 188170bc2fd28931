"""Prepares this rank's share of each global batch, in worker processes that run ahead of the step."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch.utils.data import DataLoader, Dataset

from trainer.data.order import Slot
from trainer.data.workers import from_workers, pickled, start_worker
from trainer.distributed.world import World
from trainer.errors import RunError, some_of

Batch = dict[str, torch.Tensor]
WEIGHT = "sample_weight"
"""The batch entry that is 1 for a real sample and 0 for padding."""
COUNT = "loss_count"
"""An optional batch entry: how many things, such as tokens, the loss of a sample is a sum over."""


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
            return [{key: value.pin_memory() for key, value in batch.items()} for batch in batches]

        redrawn = {phase: pinned(batches) for phase, batches in self.redrawn.items()}
        return GlobalBatch(self.slots, self.rows, pinned(self.micro_batches), redrawn)


Prepare = Callable[[Slot], Batch]
Collate = Callable[[list[Batch]], Batch]


def stack_samples(samples: list[Batch]) -> Batch:
    for key in samples[0]:
        if len(shapes := {tuple(sample[key].shape) for sample in samples}) > 1:
            raise RunError(
                f"The samples' '{key}' has the shapes {some_of(sorted(shapes), 3)}. Pad it in the task's `prepare`, "
                "or give the task a `collate`."
            )
    return {key: torch.stack([sample[key] for sample in samples]) for key in samples[0]}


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
            return GlobalBatch(slots, self._rows, self._batches(shares, self._prepare), redrawn)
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


def _unless_error(batch: Any) -> GlobalBatch:
    if isinstance(batch, RunError):
        raise batch
    return batch
