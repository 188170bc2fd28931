"""Turns the first failure of a job into its one message."""

import contextlib
import logging
import os
import sys
import time
import traceback
from typing import NoReturn

import torch
import torch.distributed as dist

from trainer.errors import EXIT_FAILURE, RunError, printable

MEMORY_ADVICE = """These settings lower memory, the cheapest first:
  train.micro_batch_size=1                     the global batch, and so the result, stays the same
  models.<name>.activation_checkpointing=true
  precision=bf16
  models.<name>.strategy=full models.<name>.wrap.policy=layer
  checkpoint.asynchronous=false                if it is host memory that ran out
  more devices, a lower data.resolution, or fewer trained models"""
_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe")
# Long enough for the rank that has the real cause to print it, and for the launcher to end the rest.
_YIELD_SECONDS = 3.0

log = logging.getLogger(__name__)


def is_out_of_memory(error: BaseException) -> bool:
    by_text = any(text in str(error) for text in ("can't allocate memory", "RESOURCE_EXHAUSTED", "out of memory"))
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or by_text


def _is_lost_peer(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _LOST_PEER)


def describe(error: BaseException, rank: int) -> str:
    if isinstance(error, RunError):
        return str(error)
    if is_out_of_memory(error):
        return f"Rank {rank} ran out of memory. {error}\n{MEMORY_ADVICE}"
    if _is_lost_peer(error):
        return f"Rank {rank} lost its connection to another rank, which has probably died. {error}"
    if isinstance(error, OSError) and error.strerror:
        return f"Rank {rank}: {error.strerror}" + (f": {error.filename}" if error.filename else "")
    return f"Rank {rank} failed.\n{''.join(traceback.format_exception(error)).rstrip()}"


class Failures:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self.store: dist.Store | None = None

    def end_job(self, error: BaseException) -> NoReturn:
        """Exits without clean-up, which would wait for ranks that are inside a collective."""
        try:
            if _is_lost_peer(error):
                time.sleep(_YIELD_SECONDS)
            if self._is_first():
                message = printable(describe(error, self._rank))
                print(f"\nerror: {message}", file=sys.stderr, flush=True)
                log.error("%s", message, exc_info=error.__cause__ if isinstance(error, RunError) else error)
            else:
                time.sleep(_YIELD_SECONDS)
        finally:
            os._exit(error.exit_status if isinstance(error, RunError) else EXIT_FAILURE)

    def _is_first(self) -> bool:
        with contextlib.suppress(dist.DistError):
            return self.store is None or self.store.add("failures", 1) == 1
        return True
