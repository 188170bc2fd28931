"""Records the allocations, collectives and work of the code inside it, which runs without its arithmetic."""

import itertools
import sys
import weakref
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from types import FrameType
from typing import Any, Self

import torch
from torch.distributed.tensor import DTensor
from torch.utils.flop_counter import flop_registry

from trainer.patching import replaced
from trainer.planning.dry_run import DryRun, Runner, tensors_among
from trainer.sharding import buckets
from trainer.torch_internals import TorchDispatchMode, is_tracing_shapes

KINDS = ("weights", "gradients", "optimizer", "ema", "gathered", "activations")
_COLLECTIVES = {
    "_allgather_base_": "all_gather",
    "_reduce_scatter_base_": "reduce_scatter",
    "allreduce_": "all_reduce",
    "alltoall_base_": "all_to_all",
}
_ALLOCATIONS = ("empty", "zeros", "_to_copy")
_END_OF_SEARCH = ("torch.nn.modules", "torch.autograd.graph", "torch.optim")
aten = torch.ops.aten
# The trace runs the CPU's attention kernel, which torch has no formula for.
_FORMULAS = flop_registry | {
    aten._scaled_dot_product_flash_attention_for_cpu: flop_registry[aten._scaled_dot_product_flash_attention],
    aten._scaled_dot_product_flash_attention_for_cpu_backward: flop_registry[
        aten._scaled_dot_product_flash_attention_backward
    ],
}
_ACCESSES = 3  # an operator typically reads two bytes for each that it writes


@dataclass
class Work:
    flops: float = 0
    """Of matrix products, convolutions and attention, recomputation included."""
    operators: float = 0
    bytes_written: float = 0

    def add(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        self.operators += 1
        if formula := _FORMULAS.get(func.overloadpacket):
            self.flops += formula(*args, **kwargs, out_val=result)
        elif "empty" not in func.__name__:
            self.bytes_written += sum(tensor.nbytes for tensor in tensors_among((result,)))

    def __add__(self, other: "Work") -> "Work":
        return Work(
            self.flops + other.flops, self.operators + other.operators, self.bytes_written + other.bytes_written
        )


@dataclass(frozen=True)
class Speeds:
    """Round figures for a kind of device. They only rank layouts, by ratios that differ little between cards."""

    flops: float
    memory_bytes: float
    link_bytes: float
    operator_seconds: float
    collective_seconds: float
    is_asynchronous: bool
    """The host queues operators while the device runs earlier ones."""

    def busy(self, work: Work, collectives: int, communicated_bytes: int) -> list[float]:
        """The seconds of each party that works at the same time. The longest is the step's."""
        device = work.flops / self.flops + _ACCESSES * work.bytes_written / self.memory_bytes
        host = work.operators * self.operator_seconds + collectives * self.collective_seconds
        link = communicated_bytes / self.link_bytes
        return [device + link, host + link] if self.is_asynchronous else [device + host + link]


GPU = Speeds(2e14, 1.5e12, 1e11, operator_seconds=1.5e-5, collective_seconds=3e-4, is_asynchronous=True)
CPU = Speeds(5e10, 1e10, 2e9, operator_seconds=1.5e-5, collective_seconds=5e-4, is_asynchronous=False)


class _Block(weakref.ref):
    """Of one storage."""

    key: int
    kind: str
    size = 0
    on_host = False
    lasting = False
    """It is there from the start of every step but the first."""


class Ledger(TorchDispatchMode):
    def __init__(self, dry_run: DryRun) -> None:
        super().__init__()
        self._dry_run = dry_run
        self._operators: dict[Any, tuple[Runner, str]] = {}
        self._blocks: dict[int, _Block] = {}
        self._changes: list[tuple[_Block, int]] = []
        self.calls: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()
        self.after_backward: list[tuple[Counter[str], Counter[str]]] = []
        """`calls` and `bytes` as they stood after each backward pass."""
        self.work = Work()

    def __enter__(self) -> Self:
        resize, size_of = torch.UntypedStorage.resize_, torch.UntypedStorage.size

        # FSDP frees and refills gathered weights by resizing their storage, which no operator shows.
        def resizing(storage: torch.UntypedStorage, size: int) -> Any:
            if id(storage) in self._blocks:
                self._resize(self._blocks[id(storage)], size)
            return resize(storage, size) if self._dry_run.has_values(storage) else storage

        def measuring(storage: torch.UntypedStorage) -> int:
            return self._blocks[id(storage)].size if id(storage) in self._blocks else size_of(storage)

        self._patches = ExitStack()
        self._patches.enter_context(replaced(torch.UntypedStorage, "resize_", resizing))
        self._patches.enter_context(replaced(torch.UntypedStorage, "size", measuring))
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self._patches.close()
        super().__exit__(*error)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back here as operators on the local shards
        if func.is_view or is_tracing_shapes():
            return func(*args, **(kwargs or {}))
        if func not in self._operators:
            self._operators[func] = self._dry_run.runner(func), func.overloadpacket.__name__
        run, name = self._operators[func]
        result = run(func, args, kwargs or {})
        if collective := _COLLECTIVES.get(name):
            self.calls[collective] += 1
            self.bytes[collective] += max(tensor.nbytes for tensor in tensors_among(args))
        elif "chunk_cat" in name:
            self.mark(args[0], "gradients")
        self.work.add(func, args, kwargs or {}, result)
        for tensor in tensors_among((result,)):
            self._block(tensor, _kind_by_caller() if name in _ALLOCATIONS else "activations")
        return result

    def _block(self, tensor: torch.Tensor, kind: str) -> _Block:
        storage = tensor.untyped_storage()
        if (block := self._blocks.get(id(storage))) is None:
            block = self._blocks[id(storage)] = _Block(storage, self._free)
            block.key, block.kind = id(storage), kind
            self._resize(block, 0 if tensor.is_meta else storage.nbytes())
        return block

    def _free(self, block: Any) -> None:
        self._resize(self._blocks.pop(block.key), 0)

    def _resize(self, block: _Block, size: int) -> None:
        self._changes.append((block, size - block.size))
        block.size = size

    def mark(self, tensors: Iterable[torch.Tensor], kind: str, *, on_host: bool = False, lasting: bool = False) -> None:
        for tensor in tensors:
            block = self._block(tensor, kind)
            block.kind, block.on_host, block.lasting = kind, on_host, lasting

    def start_step(self) -> None:
        self._changes = [(block, block.size) for block in list(self._blocks.values())]
        self.calls.clear()
        self.bytes.clear()
        self.after_backward.clear()

    def peak(self, *, on_host: bool) -> dict[str, int]:
        """Bytes by kind, at the moment of the step when their sum is largest."""
        changes = [(b.kind, change) for b, change in self._changes if b.on_host == on_host and not b.lasting]
        totals = [0, *itertools.accumulate(change for _, change in changes)]
        live = dict.fromkeys(KINDS, 0)
        for block in list(self._blocks.values()):
            live[block.kind] += block.size if block.lasting and block.on_host == on_host else 0
        for kind, change in changes[: totals.index(max(totals))]:
            live[kind] += change
        return live


def _kind_by_caller() -> str:
    frame: FrameType | None = sys._getframe(2)
    while frame and not (module := frame.f_globals.get("__name__", "")).startswith(_END_OF_SEARCH):
        if "_fully_shard" in module:
            return "gathered"
        if module == buckets.__name__ and frame.f_code.co_name != "_flat":
            return "gathered" if frame.f_code.co_name == "copies" else "gradients"
        frame = frame.f_back
    return "activations"
