"""Collectives between CPU ranks on one machine: data in a file that all of them map, and barriers over pipes.

gloo sends the data over sockets, and each of its barriers takes a millisecond of waking threads.
"""

import contextlib
import mmap
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist

from trainer.errors import SAME_CALLS, RunError

_FOLDER = "/dev/shm" if Path("/dev/shm").is_dir() else None
_SLOT_BYTES = 4 << 20
_SHARE_OF_FREE_SPACE = 16  # loader workers need the rest, and a container has 64 MB in all


class Exchange:
    """Each rank writes to its own slot, and reads the others' after a barrier.

    It has two slots, used in turn: a rank that passes a barrier knows that all have read the turn before.
    """

    def __init__(self, group: dist.ProcessGroup, folder: Path) -> None:
        self._rank, self._size = rank, size = group.rank(), group.size()
        self._others = [other for other in range(size) if other != rank]
        memory = torch.from_file(
            str(folder / "slots"), shared=True, size=(folder / "slots").stat().st_size, dtype=torch.uint8
        )
        self._turns, self._slot_bytes = list(memory.view(2, size, -1)), len(memory) // (2 * size)
        self._inboxes = [os.open(folder / f"{rank}-{hop}", os.O_RDONLY | os.O_NONBLOCK) for hop in _hops(size)]
        self._outboxes = [os.open(folder / f"{(rank + hop) % size}-{hop}", os.O_WRONLY) for hop in _hops(size)]
        for inbox in self._inboxes:
            os.set_blocking(inbox, True)
        self.barriers = 0

    def _barrier(self, operation: bytes, parts: Sequence[torch.Tensor]) -> None:
        self.barriers += 1
        signal = operation + sum(part.nbytes for part in parts).to_bytes(8)
        for inbox, outbox in zip(self._inboxes, self._outboxes, strict=True):
            try:
                os.write(outbox, signal)
                heard = os.read(inbox, len(signal))
            except BrokenPipeError:
                heard = b""
            if not heard:
                raise RuntimeError("Connection closed by peer")
            if heard != signal:
                raise RunError(f"The ranks are exchanging different tensors. {SAME_CALLS}")

    def _next_slots(self, dtype: torch.dtype) -> torch.Tensor:
        self._turns.reverse()
        return self._turns[0].view(dtype)

    def gather(self, parts: Sequence[torch.Tensor]) -> None:
        """Fills the other ranks' parts with theirs. The first part is the longest."""
        width = self._slot_bytes // parts[0].itemsize
        for start in range(0, len(parts[0]), width):
            slots, pieces = self._next_slots(parts[0].dtype), [part[start : start + width] for part in parts]
            slots[self._rank, : len(pieces[self._rank])] = pieces[self._rank]
            self._barrier(b"g", parts)
            for other in self._others:
                pieces[other].copy_(slots[other, : len(pieces[other])])

    def reduce(self, parts: Sequence[torch.Tensor], result: torch.Tensor, *, average: bool) -> None:
        """Sums this rank's part over the ranks. `result` may be that part itself."""
        width = self._slot_bytes // parts[0].itemsize // self._size
        for start in range(0, len(parts[0]), width):
            pieces = [part[start : start + width] for part in parts]
            slots = self._next_slots(parts[0].dtype)[:, : self._size * width].unflatten(1, (self._size, width))
            for other in self._others:
                slots[self._rank, other, : len(pieces[other])] = pieces[other]
            self._barrier(b"r", parts)
            total = pieces[self._rank]
            for other in self._others:
                total = torch.add(total, slots[other, self._rank, : len(total)], out=result[start : start + width])
            if average:
                total.div_(self._size)

    def average(self, values: torch.Tensor) -> None:
        parts = values.tensor_split(self._size)
        self.reduce(parts, parts[self._rank], average=True)
        self.gather(parts)


def _hops(size: int) -> list[int]:
    """After a signal over each of these distances in turn, every rank has heard from all."""
    return [1 << power for power in range((size - 1).bit_length())]


def open_exchange(group: dist.ProcessGroup) -> Exchange | None:
    """None, on all ranks, if there is no room for the files or a rank does not see them."""
    size, made = group.size(), list[Path | None]([None])
    with contextlib.ExitStack() as until_opened:
        dist.barrier(group)  # so that the files have names for a moment only, and a killed job leaves none behind
        with contextlib.suppress(OSError):
            if group.rank() == 0:
                folder = Path(until_opened.enter_context(tempfile.TemporaryDirectory(prefix="trainer-", dir=_FOLDER)))
                pages = shutil.disk_usage(folder).free // _SHARE_OF_FREE_SPACE // (2 * size) // mmap.PAGESIZE
                # Written out now: a page that found no room later would kill the process.
                (folder / "slots").write_bytes(bytes(2 * size * min(_SLOT_BYTES, pages * mmap.PAGESIZE)))
                for name in (f"{rank}-{hop}" for rank in range(size) for hop in _hops(size)):
                    os.mkfifo(folder / name)
                made = [folder if pages else None]
        dist.broadcast_object_list(made, group=group, group_src=0)
        seen = torch.tensor(int(bool(made[0] and made[0].is_dir())))
        dist.all_reduce(seen, dist.ReduceOp.MIN, group)
        exchange = Exchange(group, made[0]) if made[0] and seen else None
        dist.barrier(group)
    return exchange
