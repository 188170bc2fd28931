"""Records every tensor allocation and every collective of the code that runs inside it."""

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
from torch.utils._pytree import tree_leaves

KINDS = ("weights", "gradients", "optimizer", "ema", "gathered", "activations")
_COLLECTIVES = {"_allgather_base_": "all_gather", "_reduce_scatter_base_": "reduce_scatter", "allreduce_": "all_reduce"}
_END_OF_SEARCH = ("torch.nn.modules", "torch.autograd.graph", "torch.optim")


@dataclass(eq=False)
class _Block:
    kind: str
    size: int = 0
    on_host: bool = False
    lasting: bool = False
    """It is there from the start of every step but the first."""


class Ledger(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._blocks: weakref.WeakKeyDictionary[torch.UntypedStorage, _Block] = weakref.WeakKeyDictionary()
        self._changes: list[tuple[_Block, int]] = []
        self._start = 0
        self.calls: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()
        self.after_backward: list[tuple[Counter[str], Counter[str]]] = []
        """`calls` and `bytes` as they stood after each backward pass."""

    def __enter__(self) -> Self:
        resize = torch.UntypedStorage.resize_

        # FSDP frees and refills gathered weights by resizing their storage, which no operator shows.
        def resizing(storage: torch.UntypedStorage, size: int) -> Any:
            if storage in self._blocks:
                self._resize(self._blocks[storage], size)
            return resize(storage, size)

        self._patch = mock.patch.object(torch.UntypedStorage, "resize_", resizing)
        self._patch.start()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self._patch.stop()
        super().__exit__(*error)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back here as operators on the local shards
        result = func(*args, **(kwargs or {}))
        caller = _calling_file()
        if "sharding_prop" in caller:  # DTensor tries each operator on whole tensors, to learn the result's shape
            return result
        if name := _COLLECTIVES.get(func.overloadpacket.__name__):
            self.calls[name] += 1
            self.bytes[name] += max(tensor.nbytes for tensor in _tensors(args))
        if "chunk_cat" in func.overloadpacket.__name__:
            self.mark(_tensors(args[0]), "gradients")
        for tensor in _tensors(result):
            self._block(tensor, "gathered" if "_fully_shard" in caller else "activations")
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

    def peak(self, *, on_host: bool) -> dict[str, int]:
        """Bytes by kind, at the moment of the step when their sum is largest."""
        live = dict.fromkeys(KINDS, 0)
        for block in self._blocks.values():
            live[block.kind] += block.size if block.lasting and block.on_host == on_host else 0
        most = dict.fromkeys(KINDS, 0)
        for at, (block, change) in enumerate(self._changes):
            live[block.kind] += change if not block.lasting and block.on_host == on_host else 0
            if at >= self._start and sum(live.values()) > sum(most.values()):
                most = dict(live)
        return most


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _calling_file() -> str:
    """The nearest caller that is part of FSDP or of DTensor's shape inference, if any."""
    frame: FrameType | None = sys._getframe(2)
    while frame and not frame.f_globals.get("__name__", "").startswith(_END_OF_SEARCH):
        if "_fully_shard" in (file := frame.f_code.co_filename) or "sharding_prop" in file:
            return file
        frame = frame.f_back
    return ""
