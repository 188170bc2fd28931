"""This rank's part of a tensor, which is sharded by rows or is plain."""

import math
from collections.abc import Iterable, Sequence
from itertools import compress, repeat
from operator import attrgetter, is_not
from typing import Any

import torch
from torch.distributed.tensor import DTensor

_GRADIENT = attrgetter("grad")


def own_rows(parameter: torch.Tensor) -> slice:
    """Follows `torch.chunk`, as DTensor does: the last ranks may hold fewer rows, or none."""
    rows = len(parameter)
    if not isinstance(parameter, DTensor):
        return slice(0, rows)
    size = math.ceil(rows / parameter.device_mesh.shape[-1])
    start = min(parameter.device_mesh.get_local_rank("shard") * size, rows)
    return slice(start, min(start + size, rows))


def are_present(gradients: Iterable[torch.Tensor | None]) -> tuple[bool, ...]:
    return tuple(map(is_not, gradients, repeat(None)))


def local_shards(tensors: Sequence[Any]) -> list[torch.Tensor]:
    return list(map(getattr, tensors, repeat("_local_tensor"), tensors))


def local(tensor: Any) -> torch.Tensor:
    return local_shards([tensor])[0]


def sharded_like(parameter: torch.Tensor, shard: torch.Tensor) -> torch.Tensor:
    """As FSDP wraps its gradients. `DTensor.from_local` would move offloaded state to the device."""
    if not isinstance(parameter, DTensor):
        return shard
    spec = parameter._spec
    if shard.dtype != parameter.dtype and spec.tensor_meta:
        spec = spec.shallow_copy_with_tensor_meta(spec.tensor_meta._replace(dtype=shard.dtype))
    return DTensor(shard, spec, requires_grad=False)


def gradients_of(parameters: Sequence[torch.Tensor]) -> tuple[tuple[bool, ...], list[torch.Tensor]]:
    """Which parameters have a gradient, and this rank's shards of those gradients."""
    gradients = list(map(_GRADIENT, parameters))
    present = are_present(gradients)
    return present, local_shards(list(compress(gradients, present)))
