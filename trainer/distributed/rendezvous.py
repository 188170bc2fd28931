"""How the ranks of one attempt find each other, under our launcher or torchrun."""

import os
import time
import uuid
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING

from trainer.errors import RunError, some_of

if TYPE_CHECKING:  # the launcher of one rank does without torch
    import torch.distributed as dist

_LEAST_WAIT_SECONDS = 120  # ranks on a cold network disk start far apart, whatever the stall time-out


@dataclass(frozen=True)
class Rendezvous:
    store: "dist.Store"
    rank: int
    size: int

    @property
    def local_rank(self) -> int:
        return int(os.environ.get("LOCAL_RANK", self.rank))

    @property
    def local_size(self) -> int:
        return int(os.environ.get("LOCAL_WORLD_SIZE", self.size))

    def side_channel(self) -> "dist.Store":
        """A connection of its own: one client serves one request at a time, and the main thread's may block."""
        channel = self.store.clone()  # type: ignore[attr-defined]
        channel.set_timeout(timedelta(seconds=30))
        return channel


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))


def join_rendezvous(stall_seconds: float) -> Rendezvous:
    """Gives this attempt a fresh key space.

    torchrun keeps one store across restarts, with the dead workers' addresses in it, and its restart count can
    differ between nodes. So each rank posts a new token, and rank 0 answers each token with its own.
    """
    import torch.distributed as dist

    if not under_torchrun() or os.environ["WORLD_SIZE"] == "1":
        return Rendezvous(dist.HashStore(), 0, 1)
    seconds = max(stall_seconds, _LEAST_WAIT_SECONDS)
    store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=seconds)))
    token = uuid.uuid4().hex
    if rank:
        store.set(f"hello/{rank}", token)
        try:
            attempt = store.get(f"welcome/{token}").decode()
        except dist.DistError:
            raise RunError(f"Rank 0 did not start within {seconds:g} s.") from None
        store.set(f"{attempt}/joined/{rank}", "")
    else:
        attempt, deadline = token, time.monotonic() + seconds
        while absent := [other for other in range(1, size) if not store.check([f"{attempt}/joined/{other}"])]:
            if time.monotonic() > deadline:
                raise RunError(f"Rank {some_of(absent)} did not start within {seconds:g} s.")
            for other in absent:
                if store.check([f"hello/{other}"]):
                    store.set(f"welcome/{store.get(f'hello/{other}').decode()}", attempt)
            time.sleep(0.02)
    return Rendezvous(dist.PrefixStore(attempt, store), rank, size)
