"""Records every tensor allocation and every collective of the code inside it, which runs without its arithmetic."""

import itertools
import sys
import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from types import FrameType
from typing import Any, Self
from unittest import mock

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from trainer.planning.dry_run import DryRun, tensors_among
from trainer.sharding.buckets import Bucket

KINDS = ("weights", "gradients", "optimizer", "ema", "gathered", "activations")
_COLLECTIVES = {"_allgather_base_": "all_gather", "_reduce_scatter_base_": "reduce_scatter", "allreduce_": "all_reduce"}
_ALLOCATIONS = ("empty", "zeros", "_to_copy")
_END_OF_SEARCH = ("torch.nn.modules", "torch.autograd.graph", "torch.optim")


@dataclass(eq=False)
class _Block:
    kind: str
    size: int = 0
    on_host: bool = False
    lasting: bool = False
    """It is there from the start of every step but the first."""


class Ledger(TorchDispatchMode):
    def __init__(self, dry_run: DryRun) -> None:
        super().__init__()
        self._dry_run = dry_run
        self._blocks: weakref.WeakKeyDictionary[torch.UntypedStorage, _Block] = weakref.WeakKeyDictionary()
        self._changes: list[tuple[_Block, int]] = []
        self._start = 0
        self.calls: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()
        self.after_backward: list[tuple[Counter[str], Counter[str]]] = []
        """`calls` and `bytes` as they stood after each backward pass."""

    def __enter__(self) -> Self:
        resize, size_of = torch.UntypedStorage.resize_, torch.UntypedStorage.size

        # FSDP frees and refills gathered weights by resizing their storage, which no operator shows.
        def resizing(storage: torch.UntypedStorage, size: int) -> Any:
            if storage in self._blocks:
                self._resize(self._blocks[storage], size)
            return resize(storage, size) if self._dry_run.has_values(storage) else storage

        def measuring(storage: torch.UntypedStorage) -> int:
            return self._blocks[storage].size if storage in self._blocks else size_of(storage)

        self._patch = mock.patch.multiple(torch.UntypedStorage, resize_=resizing, size=measuring)
        self._patch.start()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self._patch.stop()
        super().__exit__(*error)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back here as operators on the local shards
        # DTensor tries each operator on fake whole tensors, to learn the result's shape.
        if func.is_view or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return func(*args, **(kwargs or {}))
        result, name = self._dry_run(func, args, kwargs or {}), func.overloadpacket.__name__
        if collective := _COLLECTIVES.get(name):
            self.calls[collective] += 1
            self.bytes[collective] += max(tensor.nbytes for tensor in tensors_among(args))
        if "chunk_cat" in name or (name == "_foreach_copy_" and _caller() == "gradients"):
            self.mark(tensors_among(args[name == "_foreach_copy_"]), "gradients")
        for tensor in tensors_among(result):
            self._block(tensor, _caller() if name in _ALLOCATIONS else "activations")
        return result

    def _block(self, tensor: torch.Tensor, kind: str) -> _Block:
        storage = tensor.untyped_storage()
        if storage not in self._blocks:
            block = self._blocks[storage] = _Block(kind)
            self._resize(block, 0 if tensor.is_meta else storage.nbytes())
            weakref.finalize(storage, self._resize, block, 0)
        return self._blocks[storage]

    def _resize(self, block: _Block, size: int) -> None:
        self._changes.append((block, size - block.size))
        block.size = size

    def mark(self, tensors: Iterable[torch.Tensor], kind: str, *, on_host: bool = False, lasting: bool = False) -> None:
        for tensor in tensors:
            block = self._block(tensor, kind)
            block.kind, block.on_host, block.lasting = kind, on_host, lasting

    def start_step(self) -> None:
        self._start = len(self._changes)
        self.calls.clear()
        self.bytes.clear()
        self.after_backward.clear()

    def peak(self, *, on_host: bool) -> dict[str, int]:
        """Bytes by kind, at the moment of the step when their sum is largest."""
        changes = [(b.kind, 0 if b.lasting or b.on_host != on_host else change) for b, change in self._changes]
        totals = list(itertools.accumulate(change for _, change in changes))
        highest = max(range(self._start, len(totals)), key=totals.__getitem__)
        live = dict.fromkeys(KINDS, 0)
        for block in self._blocks.values():
            live[block.kind] += block.size if block.lasting and block.on_host == on_host else 0
        for kind, change in changes[: highest + 1]:
            live[kind] += change
        return live


def _caller() -> str:
    """The kind of tensor that the calling code allocates."""
    frame: FrameType | None = sys._getframe(2)
    while frame and not (module := frame.f_globals.get("__name__", "")).startswith(_END_OF_SEARCH):
        if frame.f_code is Bucket.add_gradients.__wrapped__.__code__:
            return "gradients"
        if "_fully_shard" in module or frame.f_code is Bucket.lend.__code__:
            return "gathered"
        frame = frame.f_back
    return "activations"
