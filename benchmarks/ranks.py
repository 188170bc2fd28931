"""Starts a benchmark's own module on several ranks."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

_POLL_SECONDS = 0.05


class Ranks:
    """Each rank reads `order` with `read_order`, answers with `answer`, and may wait for its turn in between."""

    def __init__(self, module: str, devices: int, order: dict[str, Any], **variables: str) -> None:
        threads = str(max(1, len(os.sched_getaffinity(0)) // devices))
        environment = os.environ | {"OMP_NUM_THREADS": threads, "GLOO_SOCKET_IFNAME": "lo"} | variables
        self._temporary, self._devices, self._turn = tempfile.TemporaryDirectory(), devices, 0
        self._folder = folder = Path(self._temporary.name)
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command = [*launcher, f"--nproc-per-node={devices}", "-m", module, json.dumps(order | {"folder": str(folder)})]
        with (folder / "log").open("w") as log:
            self._process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        (self._folder / "end").touch()
        self._process.wait()
        self._temporary.cleanup()

    @property
    def log(self) -> str:
        return (self._folder / "log").read_text()

    def take_turn(self) -> list[Any] | None:
        """Every rank's next answer. None if a rank has failed."""
        files = [self._folder / f"answer-{self._turn}-{rank}" for rank in range(self._devices)]
        (self._folder / f"turn-{self._turn}").touch()
        self._turn += 1
        _wait_until(lambda: self._process.poll() is not None or all(map(Path.exists, files)))
        if all(map(Path.exists, files)):
            return [json.loads(file.read_text()) for file in files]
        print(self.log[-4000:], file=sys.stderr)
        return None


def on_ranks(module: str, devices: int, order: dict[str, Any], **variables: str) -> list[Any] | None:
    with Ranks(module, devices, order, **variables) as ranks:
        return ranks.take_turn()


def read_order() -> dict[str, Any]:
    return json.loads(sys.argv[1])


def answer(value: Any, turn: int = 0) -> None:
    file = Path(read_order()["folder"], f"answer-{turn}-{os.environ['RANK']}")
    file.with_suffix(".partial").write_text(json.dumps(value))
    file.with_suffix(".partial").rename(file)


def wait_for_turn(turn: int) -> bool:
    """False if there will be no more."""
    start, end = (Path(read_order()["folder"], name) for name in (f"turn-{turn}", "end"))
    _wait_until(lambda: start.exists() or end.exists())
    return start.exists()


def _wait_until(holds: Callable[[], bool]) -> None:
    while not holds():
        time.sleep(_POLL_SECONDS)
