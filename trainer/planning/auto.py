"""`train.micro_batch_size=auto`.

The estimate runs in a process of its own. It needs a fake process group, and it calls the task on tensors with no
values, which the task could keep.
"""

import copy
import json
import logging
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trainer.backends.devices import default_precision, memory_bytes
from trainer.backends.handover import hand_over, take_over
from trainer.backends.world import World
from trainer.config.schema import Config, from_plain
from trainer.errors import InputError
from trainer.planning.budget import MICRO_BATCH, apply_layout, as_overrides
from trainer.planning.planner import DoesNotFit, open_planner
from trainer.reporting.console import Console, size

_MOST_SECONDS = 300  # a loop in a task may never end on tensors that have no values

log = logging.getLogger(__name__)


def choose_micro_batch(config: Config, world: World, console: Console) -> None:
    """Writes its choice into `config`, on every rank."""
    device_bytes = min(world.gather(memory_bytes(world.device, config.backend, world.local_size)))
    console.say(f"Finding the largest micro-batch that fits {size(device_bytes)}. Set {MICRO_BATCH} to skip this.")
    answer = world.from_main(lambda: _ask(config, world, device_bytes))
    if "refusal" in answer:
        raise InputError(answer["refusal"])
    if "failure" in answer:
        config.train.micro_batch_size = None
        console.warn(
            f"This run's memory cannot be estimated ({answer['failure']}), so each device computes its whole share of "
            f"the batch at once. If that does not fit, set {MICRO_BATCH}."
        )
    else:
        apply_layout(config, answer["layout"])
        console.say(f"Chose {' '.join(as_overrides(answer['layout']))}, for an estimated {size(answer['peak'])}")


def _ask(config: Config, world: World, device_bytes: float) -> dict[str, Any]:
    config = copy.deepcopy(config)
    config.fsdp.group_size = config.fsdp.group_size or world.local_size
    config.backend.name = world.backend
    config.backend.cuda_graphs &= world.backend == "cuda"
    if config.precision.compute == "auto":
        config.precision.compute = default_precision(world.device)
    with tempfile.TemporaryDirectory(prefix="trainer-") as folder:
        answer = Path(folder, "answer.json")
        question = {"config": asdict(config), "devices": world.size, "bytes": device_bytes, "answer": str(answer)}
        with hand_over(question, config) as file:
            command, environment = [sys.executable, "-m", __name__, file], os.environ | {"CUDA_VISIBLE_DEVICES": ""}
            try:
                process = subprocess.run(command, env=environment, capture_output=True, timeout=_MOST_SECONDS)
            except subprocess.TimeoutExpired:
                return {"failure": f"it took over {_MOST_SECONDS} s"}
        if answer.exists():
            return json.loads(answer.read_text(encoding="utf-8"))
    log.warning("The estimate failed:\n%s", process.stderr.decode(errors="replace"))
    return {"failure": f"its process ended with status {process.returncode}"}


def _answer(question: dict[str, Any]) -> dict[str, Any]:
    try:
        with open_planner(from_plain(Config, question["config"]), question["devices"], 1) as planner:
            layout, estimate = planner.choose(question["bytes"])
    except DoesNotFit as error:
        return {"refusal": str(error)}
    except Exception as error:  # a task that cannot run without values may still train
        return {"failure": f"{type(error).__name__}: {error}".splitlines()[0]}
    return {"layout": layout, "peak": estimate.peak}


if __name__ == "__main__":
    asked = take_over(sys.argv[1])
    Path(asked["answer"]).write_text(json.dumps(_answer(asked)), encoding="utf-8")
    os._exit(0)  # collecting the libraries on the way out would take seconds
