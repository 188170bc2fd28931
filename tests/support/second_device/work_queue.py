"""What the host can know of the device's queue: what it launched, where it waited, and which copies have arrived."""

import sys
import threading
from dataclasses import dataclass, field
from pathlib import Path

import torch

_NOT_CALLERS = str(Path(torch.__file__).parent), str(Path(__file__).parent)


@dataclass
class Record:
    operators: list = field(default_factory=list)
    waits: list = field(default_factory=list)


def _caller():
    frame = sys._getframe()
    while frame:
        code = frame.f_code
        if not code.co_filename.startswith(_NOT_CALLERS) and not code.co_name.startswith("__torch_"):
            return f"{code.co_name} ({code.co_filename}:{frame.f_lineno})"
        frame = frame.f_back
    return "the backward pass"  # which has a thread of its own, as on a GPU


class WorkQueue:
    """Kernels run at once. But a copy to the host that does not block arrives only when the host waits for it."""

    def __init__(self):
        self.position = self.products = 0
        self.upload_stream = None
        """Of late_uploads.py, while it is the current one."""
        self.sync_debug_mode = "default"
        self.graph = None
        """During a capture, a list of functions that each run a kernel again, on the same memory."""
        self._record, self._recorded_from = None, 0
        self._copies, self._lock = [], threading.RLock()

    def record_into(self, record):
        """None stops the recording."""
        self._record, self._recorded_from = record, self.position

    def launch(self, operator, tensors):
        self.position += 1
        self.products += operator in ("mm", "addmm")
        if self._record:
            self._record.operators.append(f"{operator} {[(tuple(t.shape), t.dtype) for t in tensors]}")

    def may_wait(self, reason):
        """CUDA makes no promise either way, so this is recorded and yet brings no copy in."""
        if self._record:
            self._record.waits.append(f"{reason} in {_caller()}")

    def wait(self, reason, position=None):
        """A wait for what was launched before the recording is not recorded: the device has the rest to do."""
        if self.sync_debug_mode == "error" or self.graph is not None:
            raise RuntimeError(f"called a synchronizing CUDA operation: {reason}")
        position = self.position if position is None else position
        if position > self._recorded_from:
            self.may_wait(reason)
        self.reach(position)

    def reach(self, position):
        self._finish_copies(lambda launched, target: launched <= position)

    def finish_copies_to(self, tensor):
        """The device reads host memory after its own earlier writes to it."""
        address = tensor.untyped_storage().data_ptr()
        self._finish_copies(lambda launched, target: target.untyped_storage().data_ptr() == address)

    def copy_later(self, target, source):
        target = target.data
        with self._lock:
            self._copies.append((self.position, target, source.clone()))
            target.fill_(torch.nan if target.is_floating_point() else 113)

    def _finish_copies(self, is_due):
        with self._lock:
            copies, self._copies = self._copies, []
            for launched, target, values in copies:
                if is_due(launched, target):
                    target.copy_(values)
                else:
                    self._copies.append((launched, target, values))


QUEUE = WorkQueue()
