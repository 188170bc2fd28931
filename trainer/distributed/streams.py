"""Keeps the host from waiting for a GPU, which works through a queue. On other devices these do the plain thing."""

import functools
import time
from collections.abc import Callable, Sequence

import torch

Tensors = dict[str, torch.Tensor]


class Mark:
    """The point that the device's queue has been filled to."""

    def __init__(self, device: torch.device) -> None:
        self._time = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event is not None:
            self._event.record()

    def is_reached(self) -> bool:
        return self._event is None or self._event.query()

    def wait(self) -> None:
        """For the work before this mark only, so the device goes on with what was queued after it."""
        if self._event is not None:
            self._event.synchronize()

    def seconds_since(self, earlier: "Mark") -> float:
        """By the device's clock. Both marks must have been reached."""
        if self._event is None or earlier._event is None:
            return self._time - earlier._time
        return earlier._event.elapsed_time(self._event) / 1000


def copy_ahead(
    batches: Sequence[Tensors], to_device: Callable[[torch.Tensor], torch.Tensor], device: torch.device
) -> list[Tensors]:
    """Copies pinned batches on a stream of their own, while the GPU still computes the step before."""

    def copy() -> list[Tensors]:
        return [{key: to_device(value) for key, value in batch.items()} for batch in batches]

    if device.type != "cuda":
        return copy()
    computing, copying = torch.cuda.current_stream(), _copy_stream(device)
    with torch.cuda.stream(copying):
        copies = copy()
    computing.wait_stream(copying)
    for batch in copies:
        for tensor in batch.values():
            tensor.record_stream(computing)  # or the next copy could reuse its memory too early
    return copies


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
