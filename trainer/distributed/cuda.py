"""What is particular to CUDA: streams and events, the choice of kernels, and graphs."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from trainer.settings import BackendConfig

Copy = Callable[[torch.Tensor], torch.Tensor]
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_stock_attention = torch.nn.functional.scaled_dot_product_attention
_cudnn_first = ExitStack()
T = TypeVar("T")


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


@contextlib.contextmanager
def copying_ahead(to_device: Copy, device: torch.device) -> Iterator[Copy]:
    """Yields a copy for pinned tensors that runs on a stream of its own, while the GPU computes the step before."""
    if device.type != "cuda":
        yield to_device
        return
    computing, copying = torch.cuda.current_stream(), _copy_stream(device)

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        copied = to_device(tensor)
        copied.record_stream(computing)  # or the next copy could reuse its memory too early
        return copied

    with torch.cuda.stream(copying):
        yield copy
    computing.wait_stream(copying)


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def choose_kernels(config: BackendConfig) -> None:
    """For the whole process, until the next call."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = config.tf32
    torch.backends.cudnn.benchmark = bool(config.cudnn_benchmark)
    _cudnn_first.close()
    # With a mask, the gradients of cuDNN's attention can be NaN where the keys half fill its last tile
    # (pytorch/pytorch#196678). So it is off unless it is chosen, and then it is kept from those calls.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if config.attention == "cudnn":
        _cudnn_first.enter_context(sdpa_kernel([SDPBackend.CUDNN_ATTENTION, *_WITHOUT_CUDNN], set_priority=True))
        _cudnn_first.callback(setattr, torch.nn.functional, "scaled_dot_product_attention", _stock_attention)
        torch.nn.functional.scaled_dot_product_attention = _guarded_attention  # type: ignore[assignment]


def _guarded_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> torch.Tensor:
    # A caller's own `sdpa_kernel` may have left cuDNN out already, and then stands.
    if attn_mask is not None and key.shape[-2] % 128 == 64 and torch.backends.cuda.cudnn_sdp_enabled():
        with sdpa_kernel(_WITHOUT_CUDNN):
            return _stock_attention(query, key, value, attn_mask, *args, **kwargs)
    return _stock_attention(query, key, value, attn_mask, *args, **kwargs)


def are_available(device: torch.device) -> bool:
    """Of CUDA graphs."""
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
