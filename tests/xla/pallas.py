"""Runs torch-xla's TPU kernels on virtual CPU devices.

Each kernel is lowered for a TPU, which checks its blocks. What goes into torch-xla's graph, in place of the TPU's
custom call and with the same operands, is the same kernel in Pallas's interpret mode.
"""

import functools
import os
from unittest import mock

CALLS = []
"""The name of each kernel that was put into a graph, and the shape of its queries on one device."""


def interpret_kernels():
    """Call it once torch-xla has its devices."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    import torch_xla
    from torch_xla.experimental import custom_kernel

    custom_kernel.trace_pallas = _trace
    torch_xla._XLAC._xla_tpu_custom_call = _call


def _trace(kernel, *args, static_argnums=None, static_argnames=(), use_cache=False, **kwargs):
    import torch
    from torch_xla.experimental.custom_kernel import to_jax_shape_dtype_struct

    args = tuple(to_jax_shape_dtype_struct(arg) if torch.is_tensor(arg) else arg for arg in args)
    return _lower(kernel, args, static_argnums, tuple(static_argnames) or None, **kwargs), None


@functools.cache
def _lower(kernel, args, static_argnums, static_argnames, **kwargs):
    import jax
    from jax.experimental import pallas
    from torch_xla.experimental.custom_kernel import _extract_backend_config

    interpreted = []

    def pallas_call(*arguments, for_tpu=pallas.pallas_call, **options):
        def call(*operands):
            interpreted.extend([for_tpu(*arguments, **options, interpret=True), [o is not None for o in operands]])
            return for_tpu(*arguments, **options)(*operands)

        return call

    jax.clear_caches()  # or a kernel that was traced before would not reach `pallas_call`
    with mock.patch.object(pallas, "pallas_call", pallas_call):
        traced = jax.jit(kernel, static_argnums=static_argnums, static_argnames=static_argnames).trace(*args, **kwargs)
    assert "custom_call_config" in _extract_backend_config(traced.lower(lowering_platforms=("tpu",)).compiler_ir())
    return kernel.__name__, interpreted[0], tuple(interpreted[1])


@functools.cache
def _computation(name, run, present, operands):
    import jax
    import torch_xla.core.xla_builder as xb

    def flat(*given):
        remaining = iter(given)
        return tuple(jax.tree.leaves(run(*(next(remaining) if is_there else None for is_there in present))))

    module = jax.jit(flat, keep_unused=True).lower(*operands).compiler_ir("hlo")
    return xb.computation_from_module_proto(name, module.as_serialized_hlo_module_proto())


def _call(operands, payload, shapes, dtypes):
    import torch_xla
    from torch_xla.experimental.custom_kernel import to_jax_shape_dtype_struct

    CALLS.append((payload[0], tuple(operands[0].shape)))
    computation = _computation(*payload, tuple(map(to_jax_shape_dtype_struct, operands)))
    results = torch_xla._XLAC._xla_user_computation(f"xla::{payload[0]}", operands, computation)
    assert [(list(r.shape), r.dtype) for r in results] == [(list(s), d) for s, d in zip(shapes, dtypes, strict=True)]
    return results
