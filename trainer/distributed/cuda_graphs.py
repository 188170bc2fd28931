"""Records a function's kernels as a CUDA graph."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")


def are_available(device: torch.device) -> bool:
    return device.type == "cuda"


class Recorder:
    """Its graphs share one pool of memory, so the outputs of one are valid only until the next replay of any."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.cuda.default_generators[device.index]
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def rehearse(self, compute: Callable[[], T]) -> T:
        """Runs it eagerly on the capturing stream, for which libraries must have set up their workspaces.

        A wait for the device raises here. In a capture it would too, but could leave CUDA unusable.
        """
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # memory that is cached for one stream is of no use to another
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.cuda.stream(self._stream):
                return compute()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            torch.cuda.synchronize()

    def capture(self, compute: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """A function that replays the kernels, and the outputs that they write to."""
        graph, generator_state = torch.cuda.CUDAGraph(), self._generator.clone_state()
        # Other threads use CUDA meanwhile, to pin batches and to watch NCCL.
        capturing = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        try:
            with torch.cuda.stream(self._stream), capturing:  # which does not leave its stream if it fails
                outputs = compute()
        except RuntimeError:
            self._generator.graphsafe_set_state(generator_state)  # its own is left in the capturing state
            with contextlib.suppress(RuntimeError):  # and the allocator may be, and would then never free a batch
                torch._C._cuda_endAllocateToPool(self._generator.device.index, self._pool)  # type: ignore[attr-defined]
                torch._C._cuda_releasePool(self._generator.device.index, self._pool)  # type: ignore[attr-defined]
            raise
        return graph.replay, outputs
