"""Starts this node's ranks, passes signals on, and leaves no process behind.

torch's elastic launcher would end the ranks 30 s after a signal, and a checkpoint may take longer. For one
device, the launcher never imports torch.
"""

import contextlib
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from subprocess import Popen
from types import FrameType

from trainer.cli.job import Job
from trainer.cli.rank import run_rank
from trainer.config.checks import check_for_xla
from trainer.config.handover import hand_over
from trainer.config.schema import Config
from trainer.distributed.cores import allowed_cores, share_of_cores
from trainer.distributed.rendezvous import under_torchrun
from trainer.distributed.signals import STOP_SIGNALS, exit_with_parent
from trainer.errors import EXIT_ABORTED, EXIT_FAILURE, EXIT_RESTART, EXIT_UNFINISHED
from trainer.fields import allow_imports

_LOOPBACK = "127.0.0.1"
_LAST_WORDS_SECONDS = 5.0


def start(job: Job) -> int:
    """Joins the ranks that torchrun started, or starts this node's own. Returns the exit status."""
    allow_imports(job.config.import_paths)
    if under_torchrun():
        if "TORCHELASTIC_RUN_ID" in os.environ:  # a shell that set the variables by hand may rightly exit first
            exit_with_parent(os.getppid())
        return run_rank(job)
    if "torch" in sys.modules:  # a caller that has paid for it gets its error before any rank starts
        job.check()
    ranks = _count_ranks(job.config)
    with hand_over(asdict(job), job.config) as file:
        while (status := launch(["-m", "trainer.cli.rank", file], ranks)) == EXIT_RESTART:
            print("Starting again, from the last checkpoint if there is one.", file=sys.stderr)
    return status


def _count_ranks(config: Config) -> int:
    if config.devices == 1:  # on any backend, which the rank then checks
        return 1
    from trainer.distributed.devices import local_ranks, resolve_backend

    backend = resolve_backend(config.backend)
    if backend == "xla":
        check_for_xla(config)
    return local_ranks(backend, config.devices)


def _environments(ranks: int, **shared: str) -> dict[int, dict[str, str]]:
    """What torchrun would tell each rank."""
    defaults = {
        "OMP_NUM_THREADS": str(share_of_cores(allowed_cores(), [allowed_cores()] * ranks)),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    shared |= {key: os.environ.get(key, value) for key, value in defaults.items()}
    shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    return {rank: shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)}


@contextlib.contextmanager
def local_rendezvous(ranks: int) -> Iterator[dict[int, dict[str, str]]]:
    """Hosts the ranks' store on a free loopback port, and yields their environments."""
    from torch.distributed import TCPStore

    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = TCPStore(_LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    yield _environments(ranks, MASTER_ADDR=_LOOPBACK, MASTER_PORT=str(store.port), TORCHELASTIC_USE_AGENT_STORE="True")


def launch(arguments: Sequence[str], ranks: int) -> int:
    """Runs `python *arguments` once for each rank, and returns the job's exit status."""
    handlers = {number: signal.getsignal(number) for number in (*STOP_SIGNALS, signal.SIGHUP, signal.SIGQUIT)}
    supervisor = _Supervisor()
    with local_rendezvous(ranks) if ranks > 1 else contextlib.nullcontext(_environments(1)) as environments:
        try:
            for environment in environments.values():
                supervisor.start(arguments, environment)
            for number, before in handlers.items():
                under_nohup = number == signal.SIGHUP and before == signal.SIG_IGN
                signal.signal(number, before if under_nohup else supervisor.on_signal)
            return supervisor.wait()
        finally:
            supervisor.kill_all()
            for number, before in handlers.items():
                signal.signal(number, before)


class _Supervisor:
    def __init__(self) -> None:
        self._processes: list[Popen] = []
        self._asked_to_stop = self._aborted = False

    def start(self, arguments: Sequence[str], environment: dict[str, str]) -> None:
        # In a session of its own, so that Ctrl-C reaches the launcher alone.
        process = Popen([sys.executable, *arguments], env=os.environ | environment, start_new_session=True)
        self._processes.append(process)

    def on_signal(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGQUIT or (number == signal.SIGINT and self._asked_to_stop):
            self._aborted = True
            return
        self._asked_to_stop = True
        for process in self._processes:
            process.send_signal(signal.SIGTERM)
        if number == signal.SIGINT:
            os.write(2, b"\nStopping after this step. Press Ctrl-C again to stop at once, without a checkpoint.\n")

    def wait(self) -> int:
        deadline = float("inf")
        while not self._aborted:
            statuses = {rank: process.poll() for rank, process in enumerate(self._processes)}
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
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        for process in self._processes:
            process.wait()


def _report(rank: int, status: int) -> int:
    if status > 0:  # the rank has said why
        return status
    message = f"\nerror: Rank {rank} was killed by {signal.Signals(-status).name}."
    if -status == signal.SIGKILL:
        from trainer.distributed.watchdog import MEMORY_ADVICE

        message += f" If nobody sent that signal, the system ran out of memory. {MEMORY_ADVICE}"
    print(message, file=sys.stderr)
    return EXIT_FAILURE
