"""Weights that live in pinned host memory, and their copies to the device."""

import functools
import mmap
import os
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from trainer.errors import RunError

_PORTABLE = 1  # cudaHostRegisterPortable


def pinned_like(tensor: Tensor, device: torch.device) -> Tensor:
    """An empty, contiguous tensor on the host, from which `device` can copy while it computes.

    torch's own pinned memory is rounded up to a power of two, and is never given back: a text encoder that has filled
    its cache would keep it for the whole run.
    """
    if device.type != "cuda" or not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    # A mapping has whole pages to itself, as CUDA needs. It is shared: a fork would copy private pinned pages.
    memory = mmap.mmap(-1, tensor.nbytes)
    pinned = torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape)
    if error := int(torch.cuda.cudart().cudaHostRegister(pinned.data_ptr(), pinned.nbytes, _PORTABLE)):
        raise RunError(
            f"The host cannot pin more memory for offloaded weights (CUDA error {error}). Keep more of them on the "
            "device with models.<name>.resident_blocks, or make them smaller with models.<name>.quantize."
        )
    weakref.finalize(pinned.untyped_storage(), _unpin, memory, pinned.data_ptr(), device, os.getpid()).atexit = False
    return pinned


def _unpin(memory: mmap.mmap, address: int, device: torch.device, owner: int) -> None:
    """`memory` stays mapped until this returns."""
    if os.getpid() == owner:  # a forked worker cannot use CUDA
        _upload_stream(device).synchronize()
        torch.cuda.cudart().cudaHostUnregister(address)


@functools.cache
def _upload_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Upload:
    """Copies pinned tensors on a stream of its own. Call `wait` before the copies are used, and before they are freed.

    Their memory is the computing stream's, so it is free again as soon as they are dropped. Memory of the copying
    stream would need `record_stream`, under which a host that runs ahead of the device takes more for every block.
    """

    def __init__(self, tensors: Sequence[Tensor], device: torch.device) -> None:
        self._copies = [torch.empty(tensor.shape, dtype=tensor.dtype, device=device) for tensor in tensors]
        self._arrival: torch.cuda.Event | None = None
        if device.type != "cuda":
            self._copy(tensors)
            return
        stream = _upload_stream(device)
        stream.wait_stream(torch.cuda.current_stream())  # whose queued kernels may still use that memory
        with torch.cuda.stream(stream):
            self._copy(tensors)
        self._arrival = stream.record_event()

    def _copy(self, tensors: Sequence[Tensor]) -> None:
        for copy, tensor in zip(self._copies, tensors, strict=True):
            copy.copy_(tensor, non_blocking=True)

    def wait(self) -> list[Tensor]:
        """The computing stream waits, and the host does not."""
        if self._arrival is not None:
            torch.cuda.current_stream().wait_event(self._arrival)
            self._arrival = None
        return self._copies

    def __del__(self) -> None:
        """A pass that fails, as a trial of the tuner may, leaves its uploads behind."""
        if getattr(self, "_arrival", None) is not None:
            self.wait()
