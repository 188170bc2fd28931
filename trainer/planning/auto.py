"""Chooses the keys of the layout that are `auto`: `train.micro_batch_size`, `fsdp.strategy` and `data.cache`.

The estimate runs in a process of its own. It needs a fake process group, and it calls the task on tensors with no
values, which the task could keep.
"""

import contextlib
import copy
import functools
import json
import logging
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from trainer.config.checks import MICRO_BATCH, Layout, apply_layout, as_overrides, auto_keys
from trainer.config.handover import hand_over, take_over
from trainer.config.schema import Config
from trainer.data.image_dataset import ImageDataset
from trainer.distributed.devices import default_precision, host_memory_bytes, memory_bytes
from trainer.distributed.watchdog import is_out_of_memory
from trainer.distributed.world import World
from trainer.errors import InputError, Restart
from trainer.fields import AUTO, from_plain
from trainer.planning.planner import DoesNotFit, Workload, keys_to_choose, open_planner
from trainer.reporting.console import size
from trainer.sharding.whole_batch import batch_norms
from trainer.storage.files import digest
from trainer.training.run import Run

if TYPE_CHECKING:
    from trainer.families.latent_diffusion import LatentDiffusion

_MOST_SECONDS = 300  # of one trace: a loop in a task may never end on tensors that have no values
_LEAST_READS = 2  # of each sample, for a cache to repay its own pass over the data
_DISK_SHARE = 0.5  # checkpoints need room too
_HOST_SHARE = 0.5  # so do the loaders and the libraries
_OFFLOAD_SHARE = 0.9  # pinned memory cannot be swapped out
_SPARE_TOKENS = 8  # a caption's length varies a little with its template and the order of its tags

_answers: dict[str, dict[str, Any]] = {}  # a run that finds new state starts again in the same process

log = logging.getLogger(__name__)


class Recovery:
    """Goes on with a smaller layout when the chosen one runs out of memory.

    One rank fails while the others wait in a collective, so the ranks cannot recover in place. That rank leaves a note
    in the run folder, and the job starts again from its last checkpoint.
    """

    def __init__(self, run: Run, chosen: Layout, peak: int, recomputable: Sequence[str], frugal: Layout) -> None:
        """`peak` is the estimate for `chosen`. It changes with the job, whose old notes then no longer apply."""
        self._run, self._job = run, f"{run.world.size} {chosen} {peak}"
        last_resort: Layout = {key: value for key, value in frugal.items() if key in chosen and key != "data.cache"}
        for name in recomputable:
            last_resort |= {f"models.{name}.activation_checkpointing": True, f"models.{name}.recomputed_blocks": None}
        resident = {key: count for key, count in chosen.items() if key.endswith(".resident_blocks") and count}
        last_resort |= dict.fromkeys(resident, 0)
        self._layouts = [chosen]
        if resident:  # which costs less than a smaller micro-batch, under which the others are copied more often
            self._layouts.append(chosen | {key: count // 2 for key, count in resident.items()})
        while (size := self._layouts[-1].get(MICRO_BATCH, 1)) > frugal.get(MICRO_BATCH, 1):
            self._layouts.append(self._layouts[-1] | {MICRO_BATCH: math.ceil(size / 2)})
        if any(self._layouts[-1].get(key) != value for key, value in last_resort.items()):
            self._layouts.append(chosen | last_resort)
        noted = [attempt + 1 for attempt in range(len(self._layouts) - 1) if self._note(attempt).exists()]
        self._attempt = max(run.world.gather(max(noted, default=0)))
        self.layout = self._layouts[self._attempt]
        if self._attempt:
            run.console.say(f"That ran out of memory, so the run uses {' '.join(as_overrides(self.layout))}")

    def _note(self, attempt: int) -> Path:
        return self._run.folder.path / f".out-of-memory-{digest(self._job)[:8]}-{attempt}"

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error) or self._attempt + 1 == len(self._layouts):
                raise
            self._run.folder.path.mkdir(parents=True, exist_ok=True)
            self._note(self._attempt).touch()
            raise Restart(
                f"Rank {self._run.world.rank} ran out of memory. "
                "The next start of this run takes a smaller layout, with the same global batch."
            ) from error


def choose_layout(run: Run) -> contextlib.AbstractContextManager[None]:
    """Writes its choice into the run's config, on every rank. Train inside the result, in case memory runs out."""
    config, world, console = run.config, run.world, run.console
    workload = _workload(run)
    keys = keys_to_choose(config, world)
    least_rows = config.train.batch_size if config.train.step_in_backward else 1
    frugal = {key: {MICRO_BATCH: least_rows, "data.cache": False}.get(key, "full") for key in auto_keys(config)}
    if not keys:
        apply_layout(config, frugal)
        return contextlib.nullcontext()
    device_bytes = min(world.gather(memory_bytes(world.device, config.backend, world.local_size)))
    console.say(f"Finding the fastest layout that fits {size(device_bytes)}.")
    question = f"{config} {device_bytes}"
    if not all(world.gather(question in _answers)):
        _answers[question] = world.from_main(lambda: _ask(config, world, device_bytes, workload))
    answer = _answers[question]
    if "refusal" in answer:
        raise InputError(answer["refusal"])
    if "failure" in answer:
        if MICRO_BATCH in keys and _has_batch_norm(run):  # whose statistics would be those of single samples
            frugal[MICRO_BATCH] = math.ceil(config.train.batch_size / world.dims.data_size)
        apply_layout(config, frugal)
        console.warn(
            f"This run's memory cannot be estimated ({answer['failure']}), so it takes the layout that needs least: "
            f"{' '.join(as_overrides({key: frugal[key] for key in keys}))}. Set those keys for a faster one."
        )
        return contextlib.nullcontext()
    layout: Layout = answer["layout"]
    console.say(f"Chose {' '.join(as_overrides(layout)) or 'no change'}, for an estimated {size(answer['peak'])}")
    recovery = Recovery(run, layout, answer["peak"], answer["recomputable"] if MICRO_BATCH in keys else [], frugal)
    apply_layout(config, frugal | recovery.layout)
    return recovery.watching()


def _has_batch_norm(run: Run) -> bool:
    return any(batch_norms(run.pipeline.specs[name].build_empty()) for name in run.config.trained_models)


def _workload(run: Run) -> Workload:
    """Also settles `data.cache=auto` where the size of an entry does not matter."""
    config, world, parts, workload = run.config, run.world, run.data.parts, Workload()
    host_bytes = min(world.gather(host_memory_bytes() / world.local_size))
    workload.snapshot_room, workload.offload_room = _HOST_SHARE * host_bytes, _OFFLOAD_SHARE * host_bytes
    is_listed = all(isinstance(part, ImageDataset) and not part.is_checked_late for part in parts)
    if config.data.cache == AUTO:
        samples_read = run.total_steps * run.order.samples_per_epoch / max(1, run.order.steps_per_epoch)
        encodings = run.cached_encodings(run.sample_requests()) if is_listed else []
        if encodings and run.start.state and run.start.resumes:  # its own cache may have filled the disk since
            config.data.cache = run.start.state.identity.config.data.cache is True
        elif encodings and samples_read >= _LEAST_READS * len(run.data.training):
            workload.cache_entries = world.from_main(lambda: {e.model: sum(1 for _ in e.inputs()) for e in encodings})
            workload.cache_room = _DISK_SHARE * min(world.gather(_free_bytes(config.data.cache_root)))
            workload.cache_room = min(workload.cache_room, config.data.cache_megabytes * 1e6)
        else:
            config.data.cache = False
    if is_listed and run.pipeline.masks_prompts:
        captions = [caption for part in parts for caption in cast(ImageDataset, part).captions()]
        captions += [request.label for request in run.sample_requests()] + [config.sample.negative_prompt or ""]
        longest = functools.partial(cast("LatentDiffusion", run.pipeline).prompt_encoder.longest, captions)
        workload.caption_tokens = world.from_main(longest) + _SPARE_TOKENS
    return workload


def _free_bytes(folder: Path) -> int:
    nearest = next(each for each in (folder.absolute(), *folder.absolute().parents) if each.exists())
    return shutil.disk_usage(nearest).free if os.access(nearest, os.W_OK) else 0


def _ask(config: Config, world: World, device_bytes: float, workload: Workload) -> dict[str, Any]:
    config = copy.deepcopy(config)
    config.fsdp.group_size = config.fsdp.group_size or world.local_size
    config.backend.cuda_graphs = config.backend.cuda_graphs and world.backend == "cuda"
    if config.precision.compute == "auto":
        config.precision.compute = default_precision(world.device)
    with tempfile.TemporaryDirectory(prefix="trainer-") as folder:
        answer = Path(folder, "answer.json")
        question = {"config": asdict(config), "devices": world.size, "bytes": device_bytes, "answer": str(answer)}
        question["workload"] = asdict(workload)
        with hand_over(question, config) as file:
            command, environment = [sys.executable, "-m", __name__, file], os.environ | {"CUDA_VISIBLE_DEVICES": ""}
            process = subprocess.run(command, env=environment, capture_output=True)
        if answer.exists():
            return json.loads(answer.read_text(encoding="utf-8"))
    if process.returncode == -signal.SIGALRM:
        return {"failure": f"one step took over {_MOST_SECONDS} s"}
    log.warning("The estimate failed:\n%s", process.stderr.decode(errors="replace"))
    return {"failure": f"its process ended with status {process.returncode}"}


def _answer(question: dict[str, Any]) -> dict[str, Any]:
    signal.alarm(_MOST_SECONDS)
    try:
        config, workload = from_plain(Config, question["config"]), Workload(**question["workload"])
        with open_planner(config, question["devices"], 1, workload) as planner:
            planner.on_estimate = lambda estimate: signal.alarm(_MOST_SECONDS)
            layout, estimate = planner.choose(question["bytes"])
    except DoesNotFit as error:
        return {"refusal": str(error)}
    except Exception as error:  # a task that cannot run without values may still train
        return {"failure": f"{type(error).__name__}: {error}".splitlines()[0]}
    return {"layout": layout, "peak": estimate.peak, "recomputable": planner.recomputable()}


if __name__ == "__main__":
    asked = take_over(sys.argv[1])
    Path(asked["answer"]).write_text(json.dumps(_answer(asked)), encoding="utf-8")
    os._exit(0)  # collecting the libraries on the way out would take seconds
