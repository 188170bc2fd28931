"""torch's CUDA kernels, replaced by the CPU's. Each first applies the rules that CUDA has and the CPU has not."""

import ctypes
import functools

import torch

from tests.support.second_device.work_queue import QUEUE

GENERATOR = torch.Generator()
"""The device's own, so that seeding or restoring the host's alone would show."""

_HOST = torch.device("cpu")
_TENSOR = torch._C.TensorType.get()
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# These have one kernel for all devices, which then looks for code that is the device's own.
_CHOOSE_BY_DEVICE = ("aten::copy_", "aten::convolution", "aten::convolution_backward")
_INDEXING = ("index", "_index_put_impl_")
_TAKE_HOST_SCALARS = ("fill_", "masked_fill_", "index_fill_", "_index_put_impl_")
_NORMS = ("native_layer_norm", "native_group_norm")


def tensors_among(values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif type(value) in (list, tuple):
            found += tensors_among(value)
    return found


def _map_tensors(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)(_map_tensors(function, item) for item in value)
    return value


class _Operator:
    """Its rules, which are worked out once: reading an operator's tags takes longer than most of these kernels."""

    def __init__(self, name):
        self.call = call = torch._library.utils.lookup_op(name)
        self.name, tags = call._opname, call.tags
        self.touches_no_values = call.is_view or torch.Tag.inplace_view in tags or self.name == "set_"
        self.takes_host_scalars = torch.Tag.pointwise in tags or self.name in _TAKE_HOST_SCALARS
        self.reads = torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags
        self.draws = torch.Tag.nondeterministic_seeded in tags
        self.tensor_places = {at for at, argument in enumerate(call._schema.arguments) if argument.type == _TENSOR}

    def check(self, args, kwargs, tensors, device):
        if self.name in _INDEXING and args[0].is_cuda:  # its indices may be on the host
            tensors = [args[0], *(index for index in tensors_among(args[1]) if index.is_cuda), *args[2:3]]
        written = args[0] if self.name.endswith("_") else None
        for tensor in tensors:
            is_scalar = self.takes_host_scalars and tensor.is_cpu and not tensor.ndim and tensor is not written
            if tensor.device != device and not is_scalar:
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {self.call} got {device} and {tensor.device}"
                )
        if kwargs.get("generator") and kwargs["generator"].device.type != "cuda":
            raise RuntimeError(f"Expected a 'cuda' device type for the generator of {self.call}, but found 'cpu'")
        if self.name in _NORMS and len({tensor.dtype for tensor in tensors}) > 1:
            raise RuntimeError(f"Expected one dtype in {self.call}, but found {[tensor.dtype for tensor in tensors]}")

    def waits(self, args, kwargs):
        """Whether the host needs a value from the device, or must first copy something there."""
        if self.name not in _INDEXING:
            return self.reads and kwargs.get("output_size") is None
        indices = tensors_among(args[1])
        is_mask = [index.dtype in (torch.bool, torch.uint8) for index in indices]
        is_masked_fill = is_mask == [True] and len(args) > 2 and args[2].is_cpu
        return any(index.is_cpu for index in indices) or (any(is_mask) and not is_masked_fill)

    def run_on_host(self, args, kwargs):
        # Only CUDA's softmax changes between fp16 and fp32 as it goes.
        if self.name in ("_softmax", "_log_softmax") and args[2]:
            return self.call(args[0].float(), args[1], False)
        if self.name in ("_softmax_backward_data", "_log_softmax_backward_data"):
            return self.call(*args[:3], args[0].dtype).to(args[3])
        if self.draws:
            return _with_device_generator(self.call, *args, **kwargs)
        result = self.call(*args, **kwargs)
        if self.call.namespace == "c10d":  # gloo works in threads of its own, and a stream's order must hold
            torch.distributed.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
        return result


_operator = functools.cache(_Operator)


def _with_device_generator(operator, *args, **kwargs):
    """The CPU's kernels take only the host's generator, which borrows the state of the device's."""
    generator, hosts = kwargs.get("generator") or GENERATOR, torch.get_rng_state()
    if "generator" in kwargs:
        kwargs["generator"] = None
    torch.set_rng_state(generator.get_state())
    try:
        return operator(*args, **kwargs)
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


def _run(kernel):
    result = kernel()

    def replay():
        for place, value in zip(tensors_among([result]), tensors_among([kernel()]), strict=True):
            place.copy_(value)

    if QUEUE.graph is not None:
        QUEUE.graph.append(replay)
    return result


class Kernels:
    """They stay registered for as long as this lives. `runtime` is the compiled runtime.cpp."""

    def __init__(self, runtime):
        self._share, self._mark_as_number = runtime.share, runtime.mark_as_number
        self._mark_as_number.argtypes = [ctypes.c_void_p]
        self._share.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int
        self._libraries = {space: torch.library.Library(space, "IMPL") for space in ("aten", "c10d")}
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
        for name in torch._C._dispatch_get_all_op_names():
            space, _, overload = name.partition("::")
            if space in self._libraries and (has_kernel(name, "CPU") or name in _CHOOSE_BY_DEVICE):
                self._libraries[space].impl(overload, functools.partial(self._call, name), "CUDA")

    def _alias(self, tensor, index):
        alias = torch.empty(0, dtype=tensor.dtype, device=_HOST)
        self._share(alias._cdata, tensor._cdata, index)
        return alias

    def _on_host(self, tensor):
        if not tensor.is_cuda:
            return tensor
        if tensor.numel() and not tensor.untyped_storage().nbytes():
            raise RuntimeError("CUDA error: an illegal memory access, to a tensor whose storage was freed")
        return self._alias(tensor, -1)

    def _as_tensor(self, value):
        """`x % 3` arrives with a number where its schema has a tensor, and not every operator takes that back."""
        if type(value) in _NUMBERS:
            value = torch.tensor(value, dtype=_NUMBERS[type(value)], device=_HOST)
            self._mark_as_number(value._cdata)
        return value

    def _call(self, name, *args, **kwargs):
        operator = _operator(name)
        with torch._C.DisableTorchFunction():
            if operator.touches_no_values:
                return operator.call.redispatch(_CPU_KEY, *args, **kwargs)
            if operator.name == "copy_":
                return self._copy(*args, **kwargs)
            return self._compute(operator, args, kwargs)

    def _copy(self, target, source, non_blocking=False):
        if not isinstance(source, torch.Tensor):
            return target.fill_(source)
        QUEUE.launch("copy_", [target, source])
        if target.is_cuda != source.is_cuda:
            if not non_blocking or (target.is_cpu and not target.is_pinned()):
                QUEUE.wait("a copy to the device" if target.is_cuda else "a copy to the host")
            elif target.is_cpu:
                QUEUE.copy_later(target, self._on_host(source))
                return target
            elif source.is_pinned():
                QUEUE.finish_copies_to(source)
                if QUEUE.upload_stream:
                    QUEUE.upload_stream.copy(self._on_host(target), source)
                    return target
            else:
                QUEUE.may_wait("a copy from unpinned memory")
        _run(functools.partial(self._on_host(target).copy_, self._on_host(source)))
        return target

    def _compute(self, operator, args, kwargs):
        tensors = tensors_among((*args, *kwargs.values()))
        if kwargs.get("device") is None:
            device = next(tensor.device for tensor in tensors if tensor.is_cuda)
        else:
            device = torch.device("cuda", torch.cuda._utils._get_device_index(kwargs["device"], optional=True))
            kwargs["device"] = _HOST
        operator.check(args, kwargs, tensors, device)
        QUEUE.launch(operator.name, tensors)
        if operator.waits(args, kwargs):
            QUEUE.wait(operator.name)

        aliases = {id(tensor): self._on_host(tensor) for tensor in tensors}
        originals = {id(aliases[id(tensor)]): tensor for tensor in tensors}
        args = _map_tensors(lambda tensor: aliases[id(tensor)], args)
        args = [self._as_tensor(value) if at in operator.tensor_places else value for at, value in enumerate(args)]
        kwargs = {key: _map_tensors(lambda tensor: aliases[id(tensor)], value) for key, value in kwargs.items()}
        result = _run(functools.partial(operator.run_on_host, args, kwargs))

        def on_device(tensor):
            original = originals.get(id(tensor))
            if original is None:
                return self._alias(tensor, device.index)
            if original.shape != tensor.shape:  # an `out` that was resized
                self._share(original._cdata, tensor._cdata, device.index)
            return original

        return _map_tensors(on_device, result)
