"""Tells slow work from a hang, in code that reports no progress of its own, such as a user's long `generate`.

Using the processor is no sign of work: a Python loop that waits for ever does too, and so does a wait for a GPU.
"""

import ctypes
import functools
import operator
import sys
import threading
import time
import traceback
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

_COMPILER = ("torch._dynamo.convert_frame", "torch._inductor.compile_fx", "torch._inductor.runtime.benchmarking")
_PROBE_MICROSECONDS = 5000
_LEAST_NATIVE_SECONDS = 3e-4  # a thread that only waits for the interpreter's lock uses far less


class Activity:
    """Made by the thread that works, and asked by another. It costs nothing until it is asked."""

    def __init__(self) -> None:
        self.computes_on_host = False
        self._thread = threading.get_ident()
        self._hook: RemovableHandle | None = None
        self._module_was_called = False
        self._imports = len(sys.modules)

    def is_working(self) -> bool:
        """Whether the rank has called a model's module or imported one of Python's, compiles, or is in an operator."""
        if self._module_was_called or len(sys.modules) != self._imports:
            return True
        if _is_compiling() or (self.computes_on_host and self._is_in_operator()):
            return True
        if self._hook is None:
            self._hook = torch.nn.modules.module.register_module_forward_pre_hook(self._note_call)
        return False

    def reset(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        self._hook, self._module_was_called = None, False
        self._imports = len(sys.modules)

    def _note_call(self, module: torch.nn.Module, arguments: Any) -> None:
        if not torch.compiler.is_compiling():
            self._module_was_called = True

    def _is_in_operator(self) -> bool:
        """Only native code goes on computing while this thread sleeps with the interpreter's lock, as `PyDLL` does."""
        if sys.platform != "linux":
            return False
        seconds_used = functools.partial(time.clock_gettime, time.pthread_getcpuclockid(self._thread))
        sleep = functools.partial(ctypes.PyDLL(None).usleep, _PROBE_MICROSECONDS)
        # One instruction, since the lock may change hands between two.
        before, _, after = map(operator.call, (seconds_used, sleep, seconds_used))
        return after - before > _LEAST_NATIVE_SECONDS


def _is_compiling() -> bool:
    """In any thread, since a GPU's backward pass has its own."""
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    return any(frame.f_globals.get("__name__") in _COMPILER for stack in stacks for frame, _ in stack)
