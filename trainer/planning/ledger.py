"""Records the allocations, collectives and work of the code inside it, which runs without its arithmetic."""

import itertools
import mmap
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.flop_counter import flop_registry

from trainer.distributed import pinned
from trainer.patching import replaced
from trainer.sharding import replicas
from trainer.torch_internals import TorchDispatchMode, is_tracing_shapes, tree_map_only

aten = torch.ops.aten
_MOST_REAL_ELEMENTS = 1 << 14
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # Python names MAP_NORESERVE only from 3.13 on
_WITHOUT_VALUES = (aten.empty.memory_format, aten.empty_strided.default)
Runner = Callable[[Any, Any, dict[str, Any]], Any]
KINDS = ("weights", "gradients", "optimizer", "ema", "gathered", "activations")
_COLLECTIVES = {
    "_allgather_base_": "all_gather",
    "_reduce_scatter_base_": "reduce_scatter",
    "allreduce_": "all_reduce",
    "alltoall_base_": "all_to_all",
}
_ALLOCATIONS = ("empty", "zeros", "_to_copy")
_END_OF_SEARCH = ("torch.nn.modules", "torch.autograd.graph", "torch.optim")
# The trace runs the CPU's attention kernel, which torch has no formula for.
_FORMULAS = flop_registry | {
    aten._scaled_dot_product_flash_attention_for_cpu: flop_registry[aten._scaled_dot_product_flash_attention],
    aten._scaled_dot_product_flash_attention_for_cpu_backward: flop_registry[
        aten._scaled_dot_product_flash_attention_backward
    ],
}
_ACCESSES = 3  # an operator typically reads two bytes for each that it writes


class _Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    nbytes: int
    view_of: int | None
    """Which of the inputs it shares its storage with."""


def tensors_among(values: Iterable[Any]) -> list[Tensor]:
    found: list[Tensor] = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)) and value and not isinstance(value[0], int):
            found += tensors_among(value)
    return found


class DryRun:
    """Runs operators for the shapes of their results, without their arithmetic and without memory.

    torch's fake tensors do that too, but take a minute for a step of SDXL. Here a result is an ordinary CPU tensor, so
    views, autograd and FSDP run at their usual speed. Its storage lies in one mapping that all such tensors share and
    that no kernel writes to. Small results of real inputs, such as masks and position ids, are really computed, so that
    code that branches on them goes its usual way.
    """

    def __init__(self, *, computes_batch: bool = False) -> None:
        """With `computes_batch`, results of any size are computed if their inputs are real, which no weight is."""
        self._computes_batch = computes_batch
        self._computes_integers = False
        self._outcomes: dict[Hashable, tuple[Any, bool]] = {}
        self._mappings: dict[int, torch.UntypedStorage] = {}
        self._largest = self._map(1 << 30)

    def _map(self, nbytes: int) -> torch.UntypedStorage:
        memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
        storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
        self._mappings[storage.data_ptr()] = storage
        return storage

    @contextmanager
    def computing_integers(self) -> Iterator[None]:
        """Of any size, for code that reads the lengths of a large batch from its token ids."""
        self._computes_integers = True
        try:
            yield
        finally:
            self._computes_integers = False

    def has_values(self, storage: torch.UntypedStorage) -> bool:
        return storage.data_ptr() not in self._mappings

    def _are_real(self, tensors: list[Tensor]) -> bool:
        return all(self.has_values(tensor.untyped_storage()) for tensor in tensors)

    def runner(self, func: Any) -> Runner:
        """What a dispatch mode calls in place of an operator that is not a view."""
        if func.namespace == "c10d":
            return _without_transfer
        if func is aten.index.Tensor:
            return self._index
        # Those whose result depends on values read zeros where there are none.
        as_they_are = torch.Tag.inplace_view, torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape
        if func.namespace == "profiler" or any(tag in func.tags for tag in as_they_are):
            return _call
        is_in_place = func._schema.is_mutable and all(result.alias_info for result in func._schema.returns)
        return self._in_place if is_in_place else self._allocating

    def _index(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        by_mask = any(index.dtype in (torch.bool, torch.uint8) for index in tensors_among(args[1]))
        return (_call if by_mask else self._allocating)(func, args, kwargs)

    def _in_place(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._are_real(tensors_among((*args, *kwargs.values()))):
            return func(*args, **kwargs)
        # It returns what it writes to: its `out` arguments, or else its first.
        schema = func._schema
        written = [kwargs[a.name] for a in schema.arguments if a.is_out] if kwargs else []
        results = (written or args)[: len(schema.returns)]
        return tuple(results) if len(results) > 1 else next(iter(results), None)

    def _allocating(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs = tensors_among((*args, *kwargs.values()))
        if inputs and inputs[0].is_meta and kwargs.get("device") is None:
            return func(*args, **kwargs)
        key = func, _described(args), _described(kwargs.items())
        if (outcome := self._outcomes.get(key)) is None:
            outcome = self._outcomes[key] = _on_meta(func, args, kwargs)
        layouts, is_small = outcome
        of_integers = self._computes_integers and not any(tensor.is_floating_point() for tensor in inputs)
        is_of_batch = bool(inputs) and not inputs[0].is_meta  # a weight is made from one on the meta device
        is_wanted = is_small or (is_of_batch and (self._computes_batch or of_integers))
        return func(*args, **kwargs) if is_wanted and self._are_real(inputs) else self._make(layouts, inputs)

    def _make(self, layout: Any, inputs: list[Tensor]) -> Any:
        if not isinstance(layout, _Layout):
            return type(layout)(self._make(one, inputs) for one in layout) if type(layout) in (list, tuple) else layout
        if layout.view_of is not None:
            base = inputs[layout.view_of]
            return base.as_strided(layout.shape, layout.strides, base.storage_offset() + layout.offset)
        if layout.nbytes > self._largest.nbytes():
            self._largest = self._map(2 * layout.nbytes)
        storage: Any = self._largest[: layout.nbytes]
        return torch.empty(0, dtype=layout.dtype).set_(storage, layout.offset, layout.shape, layout.strides)


def _call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return func(*args, **kwargs)


def _described(values: Iterable[Any]) -> tuple[Any, ...]:
    """All that decides the layout of a result. A number's type does: 2 and 2.0 are equal, but promote differently."""
    return tuple(
        [
            (value.shape, value.stride(), value.dtype)
            if isinstance(value, Tensor)
            else _described(value)
            if isinstance(value, (list, tuple))
            else (type(value), value)
            for value in values
        ]
    )


def _on_meta(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, bool]:
    """The layouts of the results, and whether they are worth computing."""

    def to_meta(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    args, kwargs = tree_map_only(Tensor, to_meta, (args, kwargs))
    if any(argument.name == "device" and argument.kwarg_only for argument in func._schema.arguments):
        kwargs = kwargs | {"device": torch.device("meta")}
    given = {tensor.untyped_storage(): at for at, tensor in enumerate(tensors_among((*args, *kwargs.values())))}

    def layout(tensor: Tensor) -> _Layout:
        storage, offset = tensor.untyped_storage(), int(tensor.storage_offset())
        return _Layout(tensor.shape, tensor.stride(), offset, tensor.dtype, storage.nbytes(), given.get(storage))

    result = func(*args, **kwargs)
    is_small = all(tensor.numel() <= _MOST_REAL_ELEMENTS for tensor in tensors_among([result]))
    return tree_map_only(Tensor, layout, result), is_small and func not in _WITHOUT_VALUES


def _without_transfer(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The fake process group copies what it is given, so it is given empty tensors."""
    originals: dict[int, Tensor] = {}

    def emptied(tensor: Tensor) -> Tensor:
        originals[id(empty := tensor.new_empty(0))] = tensor
        return empty

    given = tree_map_only(Tensor, emptied, args)
    if func is torch.ops.c10d.alltoall_base_.default:  # its split sizes must add up to the tensors' own
        given = (*given[:3], [], [], *given[5:])
    return tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), func(*given, **kwargs))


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
    upload_bytes: float
    """From the host."""
    operator_seconds: float
    collective_seconds: float
    is_asynchronous: bool
    """The host queues operators while the device runs earlier ones."""

    def busy(self, work: Work, collectives: int, communicated_bytes: int, uploaded_bytes: float) -> list[float]:
        """The seconds of each party that works at the same time. The longest is the step's."""
        device = work.flops / self.flops + _ACCESSES * work.bytes_written / self.memory_bytes
        host = work.operators * self.operator_seconds + collectives * self.collective_seconds
        link = communicated_bytes / self.link_bytes
        uploads = uploaded_bytes / self.upload_bytes
        return [device + link, host + link, uploads] if self.is_asynchronous else [device + host + link + uploads]


GPU = Speeds(2e14, 1.5e12, 1e11, 2e10, operator_seconds=1.5e-5, collective_seconds=3e-4, is_asynchronous=True)
CPU = Speeds(5e10, 1e10, 2e9, 1e10, operator_seconds=1.5e-5, collective_seconds=5e-4, is_asynchronous=False)


class _Block(weakref.ref):
    """Of one storage."""

    key: int
    kind: str
    size = 0
    on_host = False
    is_rounded = False
    """It is in torch's pinned memory, which comes in powers of two."""
    lasting = False
    """It is there from the start of every step but the first."""

    def taken_by(self, change: int) -> int:
        if not (self.is_rounded and change):
            return change
        return (1 if change > 0 else -1) << (abs(change) - 1).bit_length()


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

    def _block(self, tensor: Tensor, kind: str) -> _Block:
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

    def mark(
        self,
        tensors: Iterable[Tensor],
        kind: str,
        *,
        on_host: bool = False,
        lasting: bool = False,
        rounded: bool = False,
    ) -> None:
        for tensor in tensors:
            block = self._block(tensor, kind)
            block.kind, block.on_host, block.lasting, block.is_rounded = kind, on_host, lasting, rounded

    def start_step(self) -> None:
        self._changes = [(block, block.size) for block in list(self._blocks.values())]
        self.calls.clear()
        self.bytes.clear()
        self.after_backward.clear()

    def peak(self, *, on_host: bool) -> dict[str, int]:
        """Bytes by kind, at the moment of the step when their sum is largest."""
        changes = [
            (b.kind, b.taken_by(change)) for b, change in self._changes if b.on_host == on_host and not b.lasting
        ]
        totals = [0, *itertools.accumulate(change for _, change in changes)]
        live = dict.fromkeys(KINDS, 0)
        for block in list(self._blocks.values()):
            live[block.kind] += block.taken_by(block.size) if block.lasting and block.on_host == on_host else 0
        for kind, change in changes[: totals.index(max(totals))]:
            live[kind] += change
        return live


def _kind_by_caller() -> str:
    frame: FrameType | None = sys._getframe(2)
    while frame and not (module := frame.f_globals.get("__name__", "")).startswith(_END_OF_SEARCH):
        if "_fully_shard" in module or module == pinned.__name__:
            return "gathered"
        if module == replicas.__name__ and frame.f_code.co_name != "_flat":
            return "gathered" if frame.f_code.co_name == "copies" else "gradients"
        frame = frame.f_back
    return "activations"
