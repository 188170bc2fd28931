"""Starts a benchmark's own module on several ranks."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any


def on_ranks(module: str, devices: int, order: dict[str, Any], **variables: str) -> list[Any] | None:
    """Each rank reads `order` with `read_order` and answers with `answer`. None if a rank failed."""
    threads = str(max(1, len(os.sched_getaffinity(0)) // devices))
    environment = os.environ | {"OMP_NUM_THREADS": threads, "GLOO_SOCKET_IFNAME": "lo"} | variables
    with tempfile.TemporaryDirectory() as folder:
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command = [*launcher, f"--nproc-per-node={devices}", "-m", module, json.dumps(order | {"folder": folder})]
        finished = subprocess.run(command, env=environment, capture_output=True, text=True)
        if finished.returncode:
            print(finished.stderr[-4000:], file=sys.stderr)
            return None
        return [json.loads(file.read_text()) for file in sorted(Path(folder).glob("rank-*.json"))]


def read_order() -> dict[str, Any]:
    return json.loads(sys.argv[1])


def answer(value: Any) -> None:
    Path(read_order()["folder"], f"rank-{os.environ['RANK']}.json").write_text(json.dumps(value))
