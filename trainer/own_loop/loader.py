"""This rank's rows of the batches that a DataLoader gives in one process, and what each rank's loss then weighs."""

import dataclasses
import functools
import itertools
import math
import random
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset

from trainer.distributed.parallel_dims import BatchLayout, ParallelDims, rank_share
from trainer.distributed.world import Runtime
from trainer.errors import InputError, RunError
from trainer.own_loop.options import called_by_the_user
from trainer.own_loop.ranks import agree
from trainer.seeding import derive_seed, generator_states, global_generators, set_generator_states, shared_generators
from trainer.sharding.entry import tensors_in
from trainer.torch_internals import tree_map

_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_KEPT_OPTIONS = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
)


@dataclass
class _Batch:
    samples: int
    uses_before: int
    """Equal for batches that were taken with no call of a model between them."""
    tensor: weakref.ref | None

    @property
    def is_alive(self) -> bool:
        return bool(self.tensor and self.tensor() is not None)


@dataclass(eq=False)
class Stream:
    """What one loader has given."""

    is_iterating: bool = False
    first: _Batch | None = None
    last: _Batch | None = None
    earlier: list[_Batch] = field(default_factory=list)
    """Those that were taken just before `last`, and may not have been used yet."""
    sizes: set[int] = field(default_factory=set)
    is_read_ahead: bool = False
    computed_rows: int = 0
    """Of this epoch and all ranks, with those that are repeated."""


class Batches:
    def __init__(self, dims: ParallelDims, device: torch.device) -> None:
        self._dims, self._device, self._uses = dims, device, 0
        self._random_state: list[bytes] | None = None
        self._has_told_of_draws = dims.data_size == 1
        self._padded_epoch: Stream | None = None
        self._streams: list[Stream] = []
        """The one that has given the newest batch comes last."""

    def note_use(self) -> None:
        self._uses += 1

    def add(self, stream: Stream, samples: int, batch: Any) -> None:
        tensors = tensors_in(batch)
        new = _Batch(samples, self._uses, weakref.ref(tensors[0]) if tensors else None)
        is_unused = stream.last and stream.last.uses_before == self._uses
        stream.earlier = [each for each in (*stream.earlier, stream.last) if each and is_unused and each.is_alive]
        if stream.first is None:
            stream.is_read_ahead, stream.computed_rows = False, 0
        stream.computed_rows += max(samples, self._dims.data_size)
        stream.first, stream.last = stream.first or new, new
        stream.sizes.add(samples)
        if not self._has_told_of_draws:
            self._random_state = global_generators(self._device)
        self._streams = [*(other for other in self._streams if other is not stream and other.last), stream]

    def has_drawn(self) -> bool:
        """Whether random numbers were drawn between the first loss and its batch. Later calls give False."""
        before, self._random_state, self._has_told_of_draws = self._random_state, None, True
        return before is not None and before != global_generators(self._device)

    def end_epoch(self, stream: Stream) -> None:
        # `itertools.cycle` and `list` keep the batches.
        is_kept = stream.first and stream.first is not stream.last and stream.first.is_alive
        if stream.last and stream.last.uses_before < self._uses and not is_kept:
            stream.last = None
        stream.is_read_ahead |= bool(is_kept) and stream.last is not None
        stream.first = None
        self._padded_epoch = stream if min(stream.sizes, default=math.inf) < self._dims.data_size else None

    def _candidates(self) -> list[Stream]:
        streams = [stream for stream in self._streams if stream.last]
        return [stream for stream in streams if stream.is_iterating] or streams[-1:]

    def current(self) -> BatchLayout | None:
        """That of the newest batch. None if the loop takes its data from elsewhere."""
        streams = self._candidates()
        if not (streams and (batch := streams[-1].last)):
            return None
        return self._dims.batch_layout(batch.samples, -(-batch.samples // self._dims.data_size), 1)

    def weight(self, layout: BatchLayout | None) -> float:
        """Of this rank's mean in the mean over the batch."""
        return len(layout.span(0)) / layout.samples if layout else 1 / self._dims.data_size

    def refuse_totals_with_padding(self, rows: int | None = None) -> None:
        """What a rank has collected over a whole epoch includes any row that it has repeated."""
        is_between_epochs = not any(stream.is_iterating for stream in self._streams)
        if is_between_epochs and self._padded_epoch and rows in (None, self._padded_epoch.computed_rows):
            raise RunError(
                "A batch had fewer rows than there are ranks, so some have repeated a row, which a total over the "
                "epoch would count. Call sharded.mean or sharded.gather on each batch, inside the loop."
            )

    def refuse_ambiguity(self, *, among_loaders: bool = True) -> None:
        """The loss may be of a batch that is not the newest, which matters if the ranks share that one otherwise."""
        streams, sizes = self._candidates()[0 if among_loaders else -1 :], set[int]()
        for stream in streams:
            assert stream.last and streams[-1].last
            stream.is_read_ahead |= any(batch.is_alive for batch in stream.earlier)
            if stream.last.uses_before == streams[-1].last.uses_before:
                sizes |= stream.sizes if stream.is_read_ahead else {stream.last.samples}
        if len(sizes) > 1 and any(size % self._dims.data_size for size in sizes):
            raise RunError(
                f"This loss may be of a batch of {' or '.join(map(str, sorted(sizes)))} samples, which "
                f"{self._dims.data_size} ranks share differently. Take one batch at a time, straight from its loader, "
                "or use drop_last=True and batch sizes that the ranks divide."
            )


@dataclasses.dataclass
class _Position:
    epoch: int = 0
    batches: int = 0
    checksum: int = 0
    """Of those batches' indices."""
    generators: list[list[Any]] = dataclasses.field(default_factory=list)
    """Their states as the epoch began, and as its sampler was first asked."""


class Loader:
    """All ranks iterate it together. Attributes that it lacks, such as `dataset`, are the DataLoader's."""

    def __init__(self, source: DataLoader, runtime: Runtime, batches: Batches) -> None:
        _check(source)
        self._source, self._runtime, self._world, self._batches = source, runtime, runtime.world, batches
        self._is_iterable = isinstance(source.dataset, IterableDataset)
        self._stream, self._position, self._resumes = Stream(), _Position(), False
        samplers = source.sampler, source.batch_sampler, getattr(source.batch_sampler, "sampler", None)
        holders = [getattr(each, "__dict__", {}) for each in (source, source.dataset, *samplers)]
        self._own_generators = [value for each in holders for value in each.values() if isinstance(value, _GENERATORS)]
        self._shares = _Shares()
        options = {name: getattr(source, name) for name in _KEPT_OPTIONS}
        self._worker_generator = torch.Generator()
        if self._is_iterable:
            options |= {"batch_size": source.batch_size, "drop_last": source.drop_last}
            options["collate_fn"] = functools.partial(_collate_shares, source.collate_fn, self._world.dims.data_size)
        else:
            options |= {"batch_sampler": self._shares, "collate_fn": source.collate_fn}
        self._inner = DataLoader(source.dataset, generator=self._worker_generator, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_source"), name)

    def __len__(self) -> int:
        return len(self._source)

    @property
    def epoch(self) -> int:
        """From 0: the one that is under way, or else the next."""
        return self._position.epoch

    def state_dict(self) -> dict[str, Any]:
        own = generator_states(self._own_generators)
        return dataclasses.asdict(self._position) | {"own_generators": own, "form": self._form()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if state["batches"] and state["form"] != self._form():
            raise InputError(f"The checkpoint is in mid-epoch of a loader with {state['form']}, not {self._form()}.")
        del state["form"]
        set_generator_states(self._own_generators, state.pop("own_generators"))
        self._position, self._resumes = _Position(**state), state["batches"] > 0

    def _form(self) -> str:
        dataset: Any = self._source.dataset
        size = "a stream" if self._is_iterable else f"{len(dataset)} samples"
        return f"{size} in batches of {self._source.batch_size}"

    def __iter__(self) -> Iterator[Any]:
        """It draws from the generators as the DataLoader would, so the order is that of the plain script."""
        with called_by_the_user():
            agree(self._world, f"starts a loader with {self._form()}")
            self._check_split()
            resumes, self._resumes = self._resumes, False
            if not resumes:
                self._position = _Position(self.epoch + bool(self._position.batches))  # the loop left that one early
            before = generator_states(shared_generators())
            self._mark(0)
            order = None if self._is_iterable else iter(cast(Any, self._source.batch_sampler))
            own_seed = derive_seed(self._seed_workers(), self.epoch)
            seed = self._world.from_main(lambda: own_seed)
            if self._world.dims.data_rank:
                self._worker_generator.manual_seed(derive_seed(seed, self._world.dims.data_rank))
            if resumes:
                set_generator_states(shared_generators(), before)
            return self._epoch(self._from_stream() if order is None else self._from_indices(order), seed)

    def _check_split(self) -> None:
        """The ranks share indices, which must name the same rows on all."""
        dataset, checksum = self._source.dataset, 0
        while isinstance(dataset, Subset) and self._world.size > 1:
            checksum = _checksum(checksum, np.asarray(dataset.indices).tolist())
            dataset = dataset.dataset
        if len(set(self._world.gather(checksum))) > 1:
            raise InputError("The ranks have split the data set differently. Call torch.manual_seed before the split.")

    def _mark(self, number: int) -> None:
        """Notes the generators' states at a place in the epoch's start. A resume puts them back there."""
        generators, marks = [*shared_generators(), *self._own_generators], self._position.generators
        if number < len(marks):
            set_generator_states(generators, marks[number])
        else:
            marks.append(generator_states(generators))

    def _seed_workers(self) -> int:
        generator = self._source.generator or torch.default_generator
        self._worker_generator.set_state(generator.get_state())
        if self._source.persistent_workers and self.epoch:
            return 0
        return int(torch.empty((), dtype=torch.int64).random_(generator=generator))

    def _after_replay(self, items: Iterator[Any], checksum: Callable[[int, Any], int]) -> Iterator[Any]:
        """Passes over what a resumed epoch has had."""
        position, before = self._position, generator_states(shared_generators())
        self._mark(1)
        if position.batches:
            found = functools.reduce(checksum, itertools.islice(items, position.batches), 0)
            if self._world.is_main and found != position.checksum:
                raise RunError(
                    "The loader does not repeat the epoch that the checkpoint stopped in. If its sampler counts "
                    "epochs, set that count from loader.epoch before the loop."
                )
            set_generator_states(shared_generators(), before)
        yield from items

    def _from_indices(self, order: Iterator[Sequence[Any]]) -> Iterator[tuple[list[Any], Any]]:
        """Rank 0's sampler decides. The others run too, so that all ranks draw alike from their generators."""
        asked: deque[list[Any]] = deque()

        def shares() -> Iterator[list[Any]]:
            replayed = self._after_replay(map(list, order), _checksum)
            while True:
                own = next(replayed, None)
                agree(self._world, "takes a batch")
                indices = self._world.from_main(lambda: own) if self._world.size > 1 else own  # noqa: B023
                if indices is None:
                    return
                asked.append(indices)
                yield _share(indices, self._world.dims.data_rank, self._world.dims.data_size)

        self._shares.iterator = shares()
        return ((asked.popleft(), batch) for batch in self._inner)

    def _from_stream(self) -> Iterator[tuple[list[Any], Any]]:
        """Rank 0 reads it and sends each rank its rows, since two readers need not see the same order."""
        world = self._world
        unstarted = itertools.chain.from_iterable([self._inner])
        items = self._after_replay(unstarted, lambda so_far, item: _checksum(so_far, item[0][0]))
        while True:
            shares = next(items, [None] * world.size) if world.is_main else None
            agree(world, "takes a batch")
            own = world.scatter(shares) if world.size > 1 else cast(Any, shares)[0]
            if own is None:
                return
            yield own

    def _epoch(self, batches: Iterator[tuple[list[Any], Any]], seed: int) -> Iterator[Any]:
        position, world = self._position, self._world
        try:
            while True:
                with called_by_the_user():
                    if world.dims.data_rank:  # or all ranks would draw the same noise
                        self._runtime.seed(derive_seed(seed, position.batches))
                    indices, batch = next(batches, (None, None))
                    if indices is None:
                        break
                    position.batches += 1
                    position.checksum = _checksum(position.checksum, indices)
                    batch = batch if world.device.type == "cpu" else tree_map(self._to_device, batch)
                    self._stream.is_iterating = True
                    self._batches.add(self._stream, len(indices), batch)
                yield batch
        finally:
            self._stream.is_iterating = False
        with called_by_the_user():
            self._position = _Position(position.epoch + 1)
            self._batches.end_epoch(self._stream)
            if world.size > 1:  # what the script draws between epochs is the same on all ranks
                torch.set_rng_state(world.from_main(torch.get_rng_state))

    def _to_device(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._runtime.to_device(value)
        if hasattr(value, "to"):  # such as a tokenizer's output
            return value.to(self._world.device)
        if dataclasses.is_dataclass(value):
            vars(value).update(tree_map(self._to_device, vars(value)))
        return value


class _Shares:
    """The batch sampler of the DataLoader that does the loading, which may outlive an epoch with its workers."""

    iterator: Iterator[list[Any]]

    def __iter__(self) -> Iterator[list[Any]]:
        return self.iterator


def _check(source: Any) -> None:
    if not isinstance(source, DataLoader):
        raise InputError(f"sharded.loader takes a torch DataLoader, not a {type(source).__name__}.")
    if source.batch_sampler is None:
        raise InputError(
            "sharded.loader cannot divide what the data set has batched. Give the DataLoader a batch_size."
        )
    if isinstance(getattr(source.batch_sampler, "sampler", None), DistributedSampler):
        raise InputError(
            "sharded.loader divides each batch among the ranks. Use shuffle=True in place of the DistributedSampler, "
            "and the global batch as batch_size."
        )


def _share(items: Sequence[Any], rank: int, ranks: int) -> list[Any]:
    """A rank that is left without a row repeats the first, with a weight of zero."""
    return [item for item, _ in rank_share(items, len(items), rank, ranks)[0]]


def _collate_shares(collate: Callable[[list[Any]], Any], ranks: int, samples: list[Any]) -> list[tuple[list[int], Any]]:
    return [(list(range(len(samples))), collate(_share(samples, rank, ranks))) for rank in range(ranks)]


def _checksum(so_far: int, indices: Sequence[Any]) -> int:
    return derive_seed(so_far, str(indices))
