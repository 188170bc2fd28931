"""This process's place among the processes, the small messages that keep them in step, and its way to its device."""

import copy
import random
import socket
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from trainer.distributed import devices
from trainer.distributed.cores import allowed_cores, share_of_cores
from trainer.distributed.network import choose_gloo_interface, without_gloo_greetings
from trainer.distributed.parallel_dims import ParallelDims
from trainer.distributed.rendezvous import Rendezvous
from trainer.distributed.watchdog import PATIENCE, Watchdog
from trainer.errors import InputError, some_of
from trainer.seeding import derive_seed
from trainer.storage.folders import Folder, RemoteFolder, folder_at
from trainer.storage.urls import probe

T = TypeVar("T")
_NETWORK_DISK_SECONDS = 70.0  # an NFS mount with `nocto` remembers a miss for 60 s, whatever we do


class World:
    def __init__(
        self,
        backend: str,
        rendezvous: Rendezvous,
        watchdog: Watchdog,
        *,
        local_devices: int = 1,
        shared_memory: bool = True,
    ) -> None:
        self.backend, self.watchdog, self.store = backend, watchdog, rendezvous.store
        self.rank, self.size = rendezvous.rank, rendezvous.size
        self.local_rank, self.local_size = rendezvous.local_rank, rendezvous.local_size
        self.device = devices.claim_device(backend, self.local_rank)
        watchdog.activity.computes_on_host = backend == "cpu"
        with without_gloo_greetings():
            node_sizes = self._join(rendezvous)
        first, own = self.rank - self.local_rank, allowed_cores()
        self.cores = share_of_cores(own, self.gather(own)[first : first + self.local_size])
        in_memory = node_sizes if shared_memory and backend == "cpu" else ()
        self.dims = ParallelDims(self.device.type, self.rank, self.size, local_devices, in_memory, watchdog.follow)

    def _join(self, rendezvous: Rendezvous) -> list[int]:
        """Returns the number of ranks on each node."""
        if not dist.is_initialized():  # a user's script may have done it
            choose_gloo_interface(rendezvous.store, self.rank, self.size)
            # No `device_id`: with it, torch 2.9 splits this group for a 2-D mesh, and overwrites its options.
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if self.backend == "cuda" else "gloo",
                store=rendezvous.store,
                rank=self.rank,
                world_size=self.size,
                timeout=PATIENCE,
            )
        # Host messages never wait for the device, and a background save must not share a group with the main thread.
        self._control = dist.new_group(backend="gloo", timeout=PATIENCE)
        self.save_group: Any = dist.new_group(backend="gloo", timeout=PATIENCE)
        self.watchdog.follow(dist.group.WORLD, self._control)
        nodes = sorted(set(self.gather((self.rank - self.local_rank, self.local_size))))
        self._node: Any = self._control
        if len(nodes) > 1:
            members = [list(range(first, first + size)) for first, size in nodes]
            self._node, _ = dist.new_subgroups_by_enumeration(members, backend="gloo", timeout=PATIENCE)
        return [size for _, size in nodes]

    def with_context_parallel(self, degree: int) -> "World":
        """The same ranks, of which `degree` share each sample. All of them must ask."""
        world = copy.copy(self)
        world.dims = replace(self.dims, context_size=degree)
        return world

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def barrier(self) -> None:
        self.largest([0.0])

    def largest(self, values: Sequence[float]) -> list[float]:
        """Between the hosts only: it does not wait for any device."""
        return self.start_largest(values)()

    def start_largest(self, values: Sequence[float]) -> Callable[[], list[float]]:
        """Returns a function that waits for the result."""
        array = np.array(values, dtype=np.float64)
        if self.size == 1:
            return array.tolist
        work: Any = dist.all_reduce(torch.from_numpy(array), dist.ReduceOp.MAX, group=self._control, async_op=True)
        return lambda: work.wait() and array.tolist()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._control)
        return values

    def gather_rows(self, value: T) -> list[T]:
        """As `gather`, for what a rank has made of its rows: one value for each part of the batch."""
        context = self.dims.context
        values: list[Any] = self.gather(None if context and context.rank else value)
        return values[:: self.dims.context_size]

    def gather_within_sample(self, value: T) -> list[T]:
        """As `gather`, but only the values of the ranks that have this one's rows."""
        first = self.dims.data_rank * self.dims.context_size
        return self.gather(value)[first : first + self.dims.context_size]

    def scatter(self, values: Sequence[T] | None) -> T:
        """Rank 0 gives one for each rank."""
        own: list[Any] = [None]
        dist.scatter_object_list(own, None if values is None else list(values), src=0, group=self._control)
        return own[0]

    def from_main(self, compute: Callable[[], T]) -> T:
        """Runs on rank 0 alone, for as long as it takes, and shares the result."""
        with self.watchdog.patient():
            result: list[Any] = [compute() if self.is_main else None]
            dist.broadcast_object_list(result, src=0, group=self._control)
        return result[0]

    def from_node_main(self, compute: Callable[[], T]) -> T:
        """Runs on the first rank of each node, for as long as it takes, and shares the result within the node."""
        with self.watchdog.patient():
            result: list[Any] = [None if self.local_rank else compute()]
            dist.broadcast_object_list(result, src=self.rank - self.local_rank, group=self._node)
            self.barrier()
        return result[0]

    def ranks_not_sharing(self, folder: Folder | Path, key: str, seconds: float = 0.0) -> list[int]:
        """Makes the folder, and returns the ranks that do not see within `seconds` what rank 0 writes there."""
        place = folder_at(folder)

        def leave_mark() -> str:
            name = f".seen-{uuid.uuid4().hex}"
            try:
                place.touch(name)
            except OSError as error:
                raise InputError(f"{key}: cannot write to {place}: {error.strerror}.") from None
            return name

        mark = self.from_main(leave_mark)
        deadline = time.monotonic() + seconds
        with self.watchdog.patient():
            while not (is_seen := place.has(mark)) and time.monotonic() < deadline:
                time.sleep(0.2)
            verdicts = self.gather(is_seen)
        self.from_main(lambda: place.delete([mark]))
        return [rank for rank, has_seen in enumerate(verdicts) if not has_seen]

    def check_shared(self, folder: Folder | Path, key: str) -> None:
        """Refuses a folder, on a disk or in a store, that is not the same one for all ranks."""
        if isinstance(folder, RemoteFolder):
            # Each node may have credentials and an endpoint of its own.
            self.from_node_main(lambda: probe(key, str(folder), write=True))
            if self.size > 1 and (ranks := self.ranks_not_sharing(folder, key)):
                raise InputError(f"{key}: {folder} is another store for rank {some_of(ranks)} than for rank 0.")
        elif ranks := self.ranks_not_sharing(folder, key, _NETWORK_DISK_SECONDS):
            hosts = self.gather(socket.gethostname())
            raise InputError(
                f"{key}: {folder} is another folder on {some_of([f'{hosts[rank]} (rank {rank})' for rank in ranks])}. "
                "Use a disk that all nodes share, or keep the checkpoints in a bucket, as with checkpoint.dir=URL."
            )

    @contextmanager
    def first_on_node(self) -> Iterator[None]:
        """One rank a node goes first, so that it downloads and the others find the files."""
        with self.watchdog.patient():
            if self.local_rank:
                self.barrier()
            yield
            if not self.local_rank:
                self.barrier()
            self.barrier()

    def close(self) -> None:
        self.barrier()
        self.watchdog.stop()
        dist.destroy_process_group()


class Runtime:
    """Moves tensors to and from the device, and seeds it. XLA has a subclass."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.shared_seed = 0
        """The step's, and the same on all ranks."""

    def to_device(self, rows: torch.Tensor) -> torch.Tensor:
        """Moves this rank's rows of a batch to where the models compute."""
        return rows.to(self.world.device, non_blocking=True)

    def to_host(self, batch: torch.Tensor) -> torch.Tensor:
        """This rank's rows of a batch that the models have computed."""
        return batch.cpu()

    def read(self, scalars: Sequence[torch.Tensor]) -> list[float]:
        """Waits for the device."""
        return torch.stack(list(scalars)).tolist()

    def start_read(self, scalars: Sequence[torch.Tensor]) -> torch.Tensor:
        """A tensor on the host, which holds the values once the device has got this far."""
        return torch.stack(list(scalars)).to("cpu", non_blocking=True)

    def seed(self, seed: int) -> None:
        self.shared_seed = seed
        # `torch.manual_seed` formats a stack trace for each kind of accelerator that has not been started.
        torch.default_generator.manual_seed(own := derive_seed(seed, self.world.dims.data_rank))
        if self.world.device.type != "cpu":
            torch.get_device_module(self.world.device).manual_seed(own)
        if self.world.dims.context:  # whose ranks must compute one loss, whichever generator it draws from
            random.seed(own)
            np.random.seed(own % 2**32)

    def flush(self) -> None:
        """Starts the work that a lazy device has queued."""

    def metrics(self) -> dict[str, float]:
        """What the device adds to each step's metrics."""
        return {}
