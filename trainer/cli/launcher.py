"""Starts this node's ranks with torch's elastic launcher, passes signals on, and leaves no process behind."""

import contextlib
import logging
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from subprocess import Popen
from types import FrameType
from typing import cast

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SubprocessContext, start_processes

from trainer.distributed.cores import allowed_cores, share_of_cores
from trainer.distributed.failure import MEMORY_ADVICE
from trainer.distributed.signals import STOP_SIGNALS
from trainer.errors import EXIT_ABORTED, EXIT_FAILURE, EXIT_UNFINISHED

_LOOPBACK = "127.0.0.1"
_LAST_WORDS_SECONDS = 5.0


@contextlib.contextmanager
def local_rendezvous(ranks: int) -> Iterator[dict[int, dict[str, str]]]:
    """Hosts the ranks' store on a free loopback port, and gives each rank the environment that torchrun would."""
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(_LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    defaults = {
        "OMP_NUM_THREADS": str(share_of_cores(allowed_cores(), [allowed_cores()] * ranks)),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    shared = {key: os.environ.get(key, value) for key, value in defaults.items()} | {
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(store.port),
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    yield {rank: shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)}


def launch(arguments: Sequence[str], ranks: int) -> int:
    """Runs `python *arguments` once for each rank, and returns the job's exit status."""
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    handlers = {number: signal.getsignal(number) for number in (*STOP_SIGNALS, signal.SIGHUP, signal.SIGQUIT)}
    with local_rendezvous(ranks) as environments, tempfile.TemporaryDirectory(prefix="trainer-") as logs:
        context = start_processes(
            "trainer",
            sys.executable,
            dict.fromkeys(range(ranks), tuple(arguments)),
            environments,
            DefaultLogsSpecs(logs),
        )
        # Elastic would end the ranks 30 s after a signal, and a checkpoint may take longer.
        supervisor = _Supervisor({r: h.proc for r, h in cast(SubprocessContext, context).subprocess_handlers.items()})
        try:
            for number, before in handlers.items():
                under_nohup = number == signal.SIGHUP and before == signal.SIG_IGN
                signal.signal(number, before if under_nohup else supervisor.on_signal)
            return supervisor.wait()
        finally:
            supervisor.kill_all()
            context.close(signal.SIGKILL)
            for number, before in handlers.items():
                signal.signal(number, before)


class _Supervisor:
    def __init__(self, processes: Mapping[int, Popen]) -> None:
        self._processes = processes
        self._asked_to_stop = self._aborted = False

    def on_signal(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGQUIT or (number == signal.SIGINT and self._asked_to_stop):
            self._aborted = True
            return
        self._asked_to_stop = True
        for process in self._processes.values():
            process.send_signal(signal.SIGTERM)
        if number == signal.SIGINT:
            os.write(2, b"\nStopping after this step. Press Ctrl-C again to stop at once, without a checkpoint.\n")

    def wait(self) -> int:
        deadline = float("inf")
        while not self._aborted:
            statuses = {rank: process.poll() for rank, process in self._processes.items()}
            ended = {rank: status for rank, status in statuses.items() if status}
            # A stop signal kills a rank outright only before it has set its handlers, when it has nothing to save.
            stopped = {rank for rank, status in ended.items() if status == EXIT_UNFINISHED or -status in STOP_SIGNALS}
            if failed := {rank: status for rank, status in ended.items() if rank not in stopped}:
                return _report(*min(failed.items(), key=lambda item: item[1]))
            if stopped and deadline == float("inf"):
                deadline = time.monotonic() + _LAST_WORDS_SECONDS
                self.on_signal(signal.SIGTERM, None)
            if None not in statuses.values() or time.monotonic() > deadline:
                return EXIT_UNFINISHED if stopped else 0
            time.sleep(0.05)
        return EXIT_ABORTED

    def kill_all(self) -> None:
        # Each rank leads a process group, which its loader workers belong to.
        for process in self._processes.values():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


def _report(rank: int, status: int) -> int:
    if status > 0:  # the rank has said why
        return status
    message = f"\nerror: Rank {rank} was killed by {signal.Signals(-status).name}."
    if -status == signal.SIGKILL:
        message += f" If nobody sent that signal, the system ran out of memory. {MEMORY_ADVICE}"
    print(message, file=sys.stderr)
    return EXIT_FAILURE
