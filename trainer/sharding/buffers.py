"""Buffers are state: they change as they would on one device, and agree on all ranks."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn
from torch._utils import _unflatten_dense_tensors

from trainer.backends.world import World
from trainer.models.composite import Composite
from trainer.sharding.batch_norm import GlobalBatchNorm, batch_norms
from trainer.sharding.plan import ModelPlan

_LARGEST_STATE = 1 << 22  # elements; a larger buffer is taken for a constant table
Home = tuple[nn.Module, str]
Values = list[tuple[Home, torch.Tensor]]


def state_buffers(model: nn.Module) -> list[Home]:
    """Those that training may change."""
    return [
        (module, name)
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if buffer.numel() <= _LARGEST_STATE
    ]


def copies_of(homes: Iterable[Home]) -> Values:
    return [(home, getattr(*home).detach().clone()) for home in homes]


@contextmanager
def replaced_by(values: Values) -> Iterator[None]:
    """Inside, the modules see and change copies of these values."""
    current = [(home, getattr(*home)) for home, _ in values]
    for home, value in values:
        setattr(*home, value.clone())
    try:
        yield
    finally:
        for home, buffer in current:
            setattr(*home, buffer)


def _holds_floats(home: Home) -> bool:
    buffer = getattr(*home)
    return buffer is not None and buffer.is_floating_point() and buffer.numel() > 0


def _flat(buffers: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat(list(map(torch.flatten, buffers)))


def _is_power_iteration(module: nn.Module, name: str) -> bool:
    """Spectral norm's vectors, in either of torch's forms. They follow the weights, and not the data."""
    stem, _, vector = name.rpartition("_")
    return vector in ("u", "v") and (type(module).__name__ == "_SpectralNorm" or hasattr(module, f"{stem}_orig"))


class Buffers:
    """Of the trained models, on ranks that each drive one device."""

    def __init__(self, world: World, root: Composite, plans: Mapping[str, ModelPlan]) -> None:
        self._world, self._batch_norm = world, GlobalBatchNorm(world.rank, world.size)
        self._vectors: list[Home] = []
        self._averaged: list[Home] = []
        self._vectors_before: Values = []
        self._averaged_before: Values = []
        self._floats_before: tuple[list[Home], list[torch.Size], torch.Tensor] | None = None
        self.changing: list[Home] = []
        """Those that the data may change."""
        for name, plan in plans.items():
            norms = batch_norms(root[name])
            for module in norms if plan.trained or plan.dtypes.compute != "fp32" else ():
                self._batch_norm.attach(module)
            if plan.trained:
                self._sort(root[name], norms, is_of_family=plan.is_of_family)

    def _sort(self, model: nn.Module, norms: list[nn.Module], *, is_of_family: bool) -> None:
        for module, name in state_buffers(model):
            is_saved = name not in module._non_persistent_buffers_set
            if _is_power_iteration(module, name):
                self._vectors.append((module, name))
            elif module in norms:
                self.changing.append((module, name))
            elif is_saved and not is_of_family:
                self.changing.append((module, name))
                if self._world.size > 1 and getattr(module, name).is_floating_point():
                    self._averaged.append((module, name))

    def begin_phase(self) -> None:
        self._vectors_before, self._averaged_before = copies_of(self._vectors), copies_of(self._averaged)
        if homes := [home for home in self.changing if _holds_floats(home)]:
            buffers = [getattr(*home).detach() for home in homes]
            self._floats_before = homes, [buffer.shape for buffer in buffers], _flat(buffers)

    @torch.no_grad()
    def repair(self, skipped: torch.Tensor) -> None:
        """After a phase that was skipped, puts back the values that it has left not finite, as in a running mean."""
        if self._floats_before is None:
            return
        (homes, shapes, before), self._floats_before = self._floats_before, None
        buffers = [getattr(*home) for home in homes]
        if [getattr(buffer, "shape", None) for buffer in buffers] == shapes:
            now = _flat(buffers)
            repaired = torch.where(skipped & ~now.isfinite(), before, now)
            torch._foreach_copy_(buffers, list(_unflatten_dense_tensors(repaired, buffers)))

    @torch.no_grad()
    def begin_pass(self, *, is_padding: bool) -> None:
        """Each micro-step repeats the same power iteration, as if there were one."""
        self._batch_norm.is_padding = is_padding
        for home, value in self._vectors_before:
            getattr(*home).copy_(value)

    @torch.no_grad()
    def end_phase(self, share_of_rows: float) -> None:
        """Any other buffer changes by the mean of the ranks' changes, so a running mean is that of all rows."""
        self._batch_norm.is_padding = False
        pairs = [(getattr(*home), before) for home, before in self._averaged_before]
        if pairs := [(now, before) for now, before in pairs if now.shape == before.shape]:
            # A mask may hold infinities, whose difference is not zero.
            changes = torch.cat([torch.where(now == before, 0, now - before).flatten() for now, before in pairs])
            dist.all_reduce(changes.mul_(share_of_rows))
            for (now, before), change in zip(pairs, changes.split([now.numel() for now, _ in pairs]), strict=True):
                now.copy_(before + change.view(now.shape))
