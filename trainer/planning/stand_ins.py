"""What a trace runs on in place of ranks, a device and a filled cache."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from trainer.data.cache import Cache
from trainer.data.loader import Batch
from trainer.distributed.parallel_dims import ParallelDims
from trainer.distributed.runtime import Runtime
from trainer.distributed.watchdog import Watchdog
from trainer.distributed.world import World
from trainer.patching import replaced
from trainer.planning.ledger import Ledger, Work
from trainer.sharding.composite import Composite
from trainer.sharding.fsdp2 import Fsdp2Engine
from trainer.sharding.plan import ModelPlan
from trainer.sharding.shards import local_shards

T = TypeVar("T")
_NO_DROPOUT = {"dropout_p": 0.0}


class _FakeWorld(World):
    def __init__(self, devices: int, nodes: int) -> None:
        self.rank = self.local_rank = 0
        self.size, self.local_size = devices * nodes, devices
        self.backend, self.device = "fake", torch.device("cpu")
        self.dims = ParallelDims("cpu", 0, self.size)
        self.watchdog = Watchdog()

    def gather(self, value: T) -> list[T]:
        return [value] * self.size


class _FakeRuntime(Runtime):
    def read(self, scalars: Sequence[torch.Tensor]) -> list[float]:
        return [0.0] * len(scalars)


class FakeEngine(Fsdp2Engine):
    ledger: Ledger
    offloaded: Sequence[str] = ()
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

    def mark_lasting(self, model: str, tensors: Iterable[Any], kind: str) -> None:
        local = local_shards([tensor for tensor in tensors if isinstance(tensor, torch.Tensor)])
        self.ledger.mark(local, kind, on_host=model in self.offloaded, lasting=True)

    def peak(self) -> int:
        return sum(self.ledger.peak(on_host=False).values())

    def backward(self, loss: torch.Tensor) -> None:
        super().backward(loss)
        self.ledger.after_backward.append((self.ledger.calls.copy(), self.ledger.bytes.copy()))
        for name in self.plans:
            self.ledger.mark(self.local_gradients(name), "gradients", on_host=name in self.offloaded)

    def finish_gradients(self) -> None:
        super().finish_gradients()
        self.passes += self.ledger.work

    def zero_gradients(self) -> None:
        super().zero_gradients()
        self.ledger.work = Work()


def whole_bytes(tensors: Iterable[Any]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors if isinstance(tensor, torch.Tensor))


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
