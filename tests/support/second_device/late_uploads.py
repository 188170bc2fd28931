"""Holds the uploads of streamed weights to the order of CUDA's streams, which the second device otherwise ignores."""

import contextlib
from dataclasses import dataclass

import torch

from tests.support.second_device.cuda_api import Stream
from tests.support.second_device.work_queue import QUEUE
from trainer.distributed import pinned


@dataclass
class Arrival:
    copies: list
    products: int


class UploadStream(Stream):
    """A copy on it leaves rubbish in its target, until the computing stream waits for an event that follows it."""

    def __init__(self):
        self._copies, self._ordered_at = [], -1
        self.head_starts = []
        """For each upload, how many matrix products were launched between its request and the wait for it."""

    def wait_stream(self, stream):
        self._ordered_at = QUEUE.position

    def copy(self, target, source):
        """`target` is the host's view of the device's memory."""
        if self._ordered_at != QUEUE.position - 1:
            raise RuntimeError("A copy may overwrite memory that a kernel of the computing stream still uses.")
        self._ordered_at = QUEUE.position
        self._copies.append((target, source))
        target.fill_(torch.nan if target.is_floating_point() else 113)

    def record_event(self, event=None):
        copies, self._copies = self._copies, []
        return Arrival(copies, QUEUE.products)

    def deliver(self, event):
        if isinstance(event, Arrival):
            self.head_starts.append(QUEUE.products - event.products)
            for target, source in event.copies:
                target.copy_(source)
            event.copies.clear()


def install():
    """After the second device. Returns the stream."""
    uploads = UploadStream()

    @contextlib.contextmanager
    def on_stream(stream):
        QUEUE.upload_stream = uploads if stream is uploads else None
        try:
            yield
        finally:
            QUEUE.upload_stream = None

    pinned._upload_stream = lambda device: uploads
    torch.cuda.stream = on_stream
    Stream.wait_event = lambda stream, event: uploads.deliver(event)
    return uploads
