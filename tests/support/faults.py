"""Faults to plant in a rank, as `prepare` of `train`. The trainer itself runs unchanged."""

import os
import resource
import signal
import time
from dataclasses import dataclass

import torch

from trainer.training.step import Stepper


@dataclass
class BeforeStep:
    """Calls `action(stepper)` on one rank, or on all for None, just before a step."""

    step: int
    rank: int | None
    action: object

    def __call__(self, rank):
        take_step = Stepper.step

        def step(stepper, batch):
            if stepper.progress.step + 1 == self.step and self.rank in (rank, None):
                self.action(stepper)
            return take_step(stepper, batch)

        Stepper.step = step


@dataclass
class Send:
    number: int

    def __call__(self, stepper):
        os.kill(os.getpid(), self.number)


def stall(stepper):
    time.sleep(600)


def exhaust_memory(stepper):
    torch.empty(2**60, dtype=torch.uint8)


def fill_disk(stepper):
    """The kernel refuses to grow any file past this, as it does when the disk is full."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))


def drop_privileges(rank):
    """Root ignores file permissions unless it gives up the capability to."""
    import ctypes

    header, no_capabilities = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    if os.geteuid() == 0:
        assert ctypes.CDLL(None).capset(header, no_capabilities) == 0


def start_late(rank):
    time.sleep(2 * rank)
