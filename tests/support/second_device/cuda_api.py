"""`torch.cuda`, as far as the trainer, FSDP and the model libraries use it."""

import contextlib
import ctypes
import time
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.support.second_device.kernels import GENERATOR
from tests.support.second_device.work_queue import QUEUE

PROPERTIES = SimpleNamespace(name="Second device", major=8, minor=0, total_memory=24 * 10**9)


class Event:
    def __init__(self, enable_timing=False):
        self._position, self._time = 0, None

    def record(self, stream=None):
        self._position, self._time = QUEUE.position, time.perf_counter()

    def wait(self, stream=None):
        pass

    def query(self):
        QUEUE.reach(self._position)
        return True

    def synchronize(self):
        QUEUE.wait("Event.synchronize", self._position)

    def elapsed_time(self, later):
        return 1000 * (later._time - self._time)


class Stream:
    """All streams share one queue, so none has another to wait for."""

    def __init__(self, device=None, priority=0):
        pass

    def record_event(self, event=None):
        event = event or Event()
        event.record()
        return event

    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        pass

    def synchronize(self):
        QUEUE.wait("Stream.synchronize")

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass


class Graph:
    """It runs the same kernels on the same memory again, and no Python of the model's."""

    def __init__(self):
        self.kernels = []

    def replay(self):
        QUEUE.launch("graph", [])
        for kernel in self.kernels:
            kernel()


@contextlib.contextmanager
def capture(graph, pool=None, stream=None, capture_error_mode="global"):
    QUEUE.graph = graph.kernels
    try:
        yield
    finally:
        QUEUE.graph = None


def replace_cuda_api(runtime, devices):
    stream = Stream()
    runtime.peak_bytes.restype = ctypes.c_size_t
    runtime.pin.argtypes, runtime.unpin.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int), [ctypes.c_void_p]
    functions = {
        "_lazy_init": lambda: None,
        "_initialized": True,
        "is_available": lambda: True,
        "device_count": lambda: devices,
        "current_device": torch._C._accelerator_getDeviceIndex,
        "set_device": torch.accelerator.set_device_index,
        "_exchange_device": torch._C._accelerator_exchangeDevice,
        "_maybe_exchange_device": torch._C._accelerator_exchangeDevice,
        "get_device_properties": lambda device=None: PROPERTIES,
        "is_bf16_supported": lambda including_emulation=True: True,
        "max_memory_allocated": lambda device=None: runtime.peak_bytes(),
        "reset_peak_memory_stats": lambda device=None: runtime.reset_peak(),
        "cudart": lambda: SimpleNamespace(cudaHostRegister=runtime.pin, cudaHostUnregister=runtime.unpin),
        "empty_cache": lambda: None,
        "Event": Event,
        "Stream": Stream,
        "current_stream": lambda device=None: stream,
        "stream": contextlib.nullcontext,
        "synchronize": lambda device=None: QUEUE.wait("torch.cuda.synchronize"),
        "get_sync_debug_mode": lambda: QUEUE.sync_debug_mode,
        "set_sync_debug_mode": lambda mode: setattr(QUEUE, "sync_debug_mode", mode),
        "CUDAGraph": Graph,
        "graph": capture,
        "graph_pool_handle": object,
        "is_current_stream_capturing": lambda: QUEUE.graph is not None,
        "default_generators": [GENERATOR] * devices,
        "manual_seed": GENERATOR.manual_seed,
        "manual_seed_all": GENERATOR.manual_seed,
        "get_rng_state": lambda device=None: GENERATOR.get_state(),
        "set_rng_state": lambda state, device=None: GENERATOR.set_state(state),
    }
    vars(torch.cuda).update(functions)
    torch.accelerator.current_stream = torch.cuda.current_stream  # which FSDP uses too
    torch.Tensor.record_stream = lambda tensor, stream: None
    _resize_storages_with(runtime)
    _use_gloo_for_nccl()


def _resize_storages_with(runtime):
    """That is how FSDP frees and refills gathered weights."""
    runtime.resize.argtypes = ctypes.c_void_p, ctypes.c_size_t
    resize_on_host = torch.UntypedStorage.resize_

    def resize(storage, size):
        if storage.device.type != "cuda":
            return resize_on_host(storage, size)
        runtime.resize(storage._cdata, size)
        return storage

    torch.UntypedStorage.resize_ = resize


def _use_gloo_for_nccl():
    init_process_group = dist.init_process_group
    dist.init_process_group = lambda backend, **options: init_process_group("gloo", **options)
