"""What a trace runs on in place of ranks, a GPU and a filled cache."""

import dataclasses
import functools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from trainer.data.cache import Cache
from trainer.data.loader import Batch
from trainer.distributed.parallel_dims import ParallelDims
from trainer.distributed.watchdog import Watchdog
from trainer.distributed.world import Runtime, World
from trainer.patching import replaced
from trainer.planning.ledger import Ledger, Work
from trainer.sharding.composite import Composite
from trainer.sharding.fsdp2 import Fsdp2Engine
from trainer.sharding.plan import REST, ModelPlan
from trainer.sharding.precision import keep_norm_weights_in_fp32
from trainer.sharding.shards import local_shards
from trainer.torch_internals import disable_dispatch_modes, tree_map_only

T = TypeVar("T")
_NO_DROPOUT = {"dropout_p": 0.0}
_GPU = torch.device("cuda", 0)
_KEYS = ("AutocastCPU", "AutocastCUDA")
_CPU_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)


class _FakeWorld(World):
    def __init__(self, devices: int, nodes: int) -> None:
        self.rank = self.local_rank = 0
        self.size, self.local_size = devices * nodes, devices
        self.backend, self.device = "fake", torch.device("cpu")
        self.dims = ParallelDims("cpu", 0, self.size)
        self.watchdog = Watchdog()

    def gather(self, value: T) -> list[T]:
        return [value] * self.size

    def largest(self, values: Sequence[float]) -> list[float]:
        return list(values)


class _FakeRuntime(Runtime):
    def read(self, scalars: Sequence[torch.Tensor]) -> list[float]:
        return [0.0] * len(scalars)


class FakeEngine(Fsdp2Engine):
    ledger: Ledger
    offloaded: Sequence[str] = ()
    pins_offloaded = False
    """As FSDP does with weights and gradients, on a GPU."""
    passes = Work()
    """The work of forward and backward passes, which grows with the batch as an optimizer's does not."""

    def adapt(self, plan: ModelPlan) -> ModelPlan:
        """Host and device are one here, so offloaded tensors are told apart afterwards. Compiled blocks hold less."""
        self.offloaded = [*self.offloaded, *[plan.name] * plan.offload]
        return dataclasses.replace(super().adapt(plan), offload=False, compiled=())

    def shard_into(self, ledger: Ledger, root: Composite, plans: Mapping[str, ModelPlan]) -> None:
        self.ledger, self.runtime = ledger, _FakeRuntime(self.world)
        self._adopt(root, plans)
        self._shard_on_meta()
        with ledger:
            self._materialise({})
        for name in plans:
            own = [p for key, p in self.parameters(name).items() if key not in self.borrowed[name]]
            self.mark_lasting(name, own, "ema" if name in root.averages else "weights")
        for block in self.streamer.blocks.values():
            ledger.mark(block.masters, "weights", on_host=True, lasting=True)

    def mark_lasting(self, model: str, tensors: Iterable[Any], kind: str) -> None:
        local = local_shards([tensor for tensor in tensors if isinstance(tensor, torch.Tensor)])
        on_host = model in self.offloaded
        is_pinned = on_host and self.pins_offloaded and kind == "weights"
        self.ledger.mark(local, kind, on_host=on_host, lasting=True, rounded=is_pinned)

    def peak(self) -> int:
        return sum(self.ledger.peak(on_host=False).values())

    def host_peak(self) -> int:
        return sum(self.ledger.peak(on_host=True).values())

    def streamed_sizes(self) -> dict[str, list[int]]:
        """What each further resident block would add. Copies that share a base are counted under its holder."""
        sizes = {}
        for name, plan in self.plans.items():
            if plan.streamed and not plan.borrows_base:
                blocks = [self.streamer.blocks.get(self.root[name].get_submodule(path)) for path in plan.streamed]
                own = [block.nbytes if block else 0 for block in blocks]
                # What is outside the blocks stays with the first of them.
                sizes[name] = [sum(own[:2]), *own[2:]][: len(plan.blocks)] if plan.streamed[0] == REST else own
        return sizes

    def backward(self, loss: torch.Tensor) -> None:
        super().backward(loss)
        self.ledger.after_backward.append((self.ledger.calls.copy(), self.ledger.bytes.copy()))
        for name in self.plans:
            gradients, on_host = self.local_gradients(name), name in self.offloaded
            self.ledger.mark(gradients, "gradients", on_host=on_host, rounded=on_host and self.pins_offloaded)

    def finish_gradients(self) -> None:
        super().finish_gradients()
        self.passes += self.ledger.work

    def zero_gradients(self) -> None:
        super().zero_gradients()
        self.ledger.work = Work()


class FakeCache(Cache):
    def __init__(self, outputs: Batch) -> None:
        self._layout = {key: (tuple(value.shape[1:]), value.dtype) for key, value in outputs.items()}
        self.entry_bytes = sum(value[0].nbytes for value in outputs.values())

    def read(self, key: str) -> Batch:
        """Ones, so that a mask hides nothing."""
        return {name: torch.ones(shape, dtype=dtype) for name, (shape, dtype) in self._layout.items()}


@contextmanager
def fake_world(devices: int, nodes: int) -> Iterator[World]:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=devices * nodes)
    try:
        yield _FakeWorld(devices, nodes)
    finally:
        dist.destroy_process_group()


def attention_as_on_a_gpu() -> AbstractContextManager[None]:
    """With dropout, the CPU's kernel keeps whole attention matrices, and a GPU's does not."""
    attend: Any = torch.nn.functional.scaled_dot_product_attention

    def without_dropout(*args: Any, **kwargs: Any) -> torch.Tensor:
        return attend(*args[:4], 0.0, *args[5:], **kwargs) if len(args) > 4 else attend(*args, **kwargs | _NO_DROPOUT)

    return replaced(torch.nn.functional, "scaled_dot_product_attention", without_dropout)


# The two differ: CUDA's runs norms, softmax and sums in fp32, which keeps larger activations. No list is copied here.
# torch's own CUDA autocast is asked about each call, on tensors that claim to be on a GPU, which any build allows.


@contextmanager
def autocast_as_on_a_gpu() -> Iterator[None]:
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings(action="ignore"):  # that the CPU's rules are replaced
            for name in _operators_with_a_rule():
                operator = torch._library.utils.lookup_op(name)
                library.impl(operator, functools.partial(_call, operator), "AutocastCPU", allow_override=True)
        yield
    finally:
        library._destroy()
        _register_our_norms_again()


def _register_our_norms_again() -> None:
    """Under a dispatch mode, torch calls the Python kernel that was registered last, even if that has been removed."""
    if keep_norm_weights_in_fp32.cache_info().currsize:
        keep_norm_weights_in_fp32()._destroy()
        keep_norm_weights_in_fp32.cache_clear()
        keep_norm_weights_in_fp32()


def _operators_with_a_rule() -> set[str]:
    names = (name for key in _KEYS for name in torch._C._dispatch_get_registrations_for_dispatch_key(key))
    return {name for name in names if name.startswith("aten::")}


def _call(operator: Any, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(_CPU_AUTOCAST), torch._C.DisableTorchFunction():
        operator, args, kwargs = _after_cuda_autocast(operator, args, kwargs)
        args, kwargs = tree_map_only(_OnGpu, lambda each: each.source.to(each.dtype), (args, kwargs))
        return operator(*args, **kwargs)


def _after_cuda_autocast(operator: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """The call that CUDA's autocast makes in place of this one: with other dtypes, or with a `dtype` argument."""
    was_enabled, dtype_before = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", True)  # `torch.autocast` would switch itself off, for want of a GPU
    torch.set_autocast_dtype("cuda", torch.get_autocast_dtype("cpu"))
    try:
        # Without autograd, an operator reaches `_OnGpu` whole, before it is decomposed.
        with torch.inference_mode(), disable_dispatch_modes():
            args, kwargs = tree_map_only(Tensor, lambda tensor: _OnGpu(tensor, tensor.dtype), (args, kwargs))
            operator(*args, **kwargs)
    except _Reached as reached:
        return reached.args
    finally:
        torch.set_autocast_enabled("cuda", was_enabled)
        torch.set_autocast_dtype("cuda", dtype_before)
    raise AssertionError(f"{operator} was given no tensor.")


class _Reached(Exception):
    """Holds the operator and the arguments that autocast passed on."""


class _OnGpu(Tensor):
    """`source` as a GPU would hold it in some dtype. It has no values, and can only be cast."""

    source: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, source: Tensor, dtype: torch.dtype) -> "_OnGpu":
        tensor: Any = Tensor._make_wrapper_subclass(cls, source.shape, dtype=dtype, device=_GPU)
        tensor.source = source
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.to.dtype:
            return cls(args[0].source, args[1])
        raise _Reached(func, args, kwargs or {})
