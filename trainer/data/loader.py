"""Prepares this rank's share of each global batch, in worker processes that run ahead of the step."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch.utils.data import DataLoader, Dataset

from trainer.backends.world import World
from trainer.data.order import Slot, rank_share
from trainer.data.workers import from_workers, pickled, start_worker
from trainer.errors import RunError

Batch = dict[str, torch.Tensor]
WEIGHT = "sample_weight"
"""The batch entry that is 1 for a real sample and 0 for padding."""
COUNT = "loss_count"
"""An optional batch entry: how many things, such as tokens, the loss of a sample is a sum over."""


@dataclass
class GlobalBatch:
    slots: list[Slot]
    micro_batches: list[Batch]
    """This rank's share."""
    real_rows: list[int] | None = None
    """How many rows of each are not padding, which comes last. None if there is no padding."""

    def pin_memory(self) -> "GlobalBatch":
        pinned = [{key: value.pin_memory() for key, value in batch.items()} for batch in self.micro_batches]
        return GlobalBatch(self.slots, pinned, self.real_rows)


class _Shares(Dataset):
    def __init__(self, prepare: Callable[[Slot], Batch], rows: int, world: World) -> None:
        self._prepare, self._rows, self._rank, self._ranks = prepare, rows, world.rank, world.size

    def __getitem__(self, slots: list[Slot]) -> GlobalBatch | RunError:
        try:
            shares = rank_share(slots, self._rows, self._rank, self._ranks)
            real_rows = [sum(is_real for _, is_real in rows) for rows in shares]
            return GlobalBatch(slots, [self._stack(rows) for rows in shares], real_rows)
        except RunError as error:
            return error  # raised in a worker, it would come back wrapped in a traceback

    def _stack(self, rows: list[tuple[Slot, bool]]) -> Batch:
        samples = [self._prepare(slot) | {WEIGHT: torch.tensor(float(is_real))} for slot, is_real in rows]
        return {key: torch.stack([sample[key] for sample in samples]) for key in samples[0]}


def _unchanged(batch: Any) -> Any:
    return batch


def load_batches(
    batches: Iterable[list[Slot]], prepare: Callable[[Slot], Batch], rows: int, workers: int, world: World
) -> Iterator[GlobalBatch]:
    loader = DataLoader(
        _Shares(prepare, rows, world),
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
