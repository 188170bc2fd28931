"""One rank of a job, whether our launcher or torchrun started it."""

import gc
import os
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

from trainer.backends.signals import StopRequest, exit_with_parent
from trainer.config.schema import Config, from_plain
from trainer.config.targets import allow_imports
from trainer.handover import hand_over, take_over
from trainer.reporting.logs import capture_library_logs, quieten_before_imports


@dataclass
class Job:
    config: Config
    command: str = "train"
    paths: dict[str, str] = field(default_factory=dict)
    given: list[str] = field(default_factory=list)
    """The keys that the user typed."""
    ranked: bool = False
    """It is a job of a sweep."""


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))


def start(job: Job) -> int:
    """Joins the ranks that torchrun started, or starts this node's own. Returns the exit status."""
    allow_imports(job.config.import_paths)
    if under_torchrun():
        if "TORCHELASTIC_RUN_ID" in os.environ:  # a shell that set the variables by hand may rightly exit first
            exit_with_parent(os.getppid())
        return run_rank(job)

    from trainer.backends.devices import local_ranks
    from trainer.backends.launcher import launch
    from trainer.checks import check_before_launch, warn_of_unused

    warn_of_unused(job.config, job.given)
    check_before_launch(job.config, training=job.command == "train")
    with hand_over(asdict(job) | {"given": []}, job.config) as file:
        return launch(["-m", "trainer.rank", file], local_ranks(job.config))


def run_rank(job: Job) -> int:
    stop = StopRequest()
    allow_imports(job.config.import_paths)
    gc.disable()  # until the libraries are imported: see `open_task`
    quieten_before_imports()
    if os.environ.get("LOCAL_RANK", "0") != "0":
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    from trainer.backends.failure import Failures
    from trainer.backends.rendezvous import meet
    from trainer.backends.watchdog import Watchdog
    from trainer.backends.world import World
    from trainer.checks import warn_of_unused
    from trainer.commands.sample import sample
    from trainer.commands.train import train
    from trainer.data.loader import worker_count

    capture_library_logs()
    config, failures = job.config, Failures(int(os.environ["RANK"]))
    try:
        if os.environ["RANK"] == "0":
            warn_of_unused(config, job.given)
        meeting = meet(config.backend.stall_seconds)
        failures.store = meeting.side_channel()
        watchdog = Watchdog(meeting, config.backend.stall_seconds, failures.end_job)
        with watchdog.patient():
            world = World(config, meeting, watchdog)
        # Under torchrun each rank composed its own config, with its own clock in the default folder's name.
        config.output_dir = world.from_main(lambda: config.output_dir)
        config.data.workers = worker_count(config.data.workers, world)
        if job.command == "sample":
            status = sample(config, world, Path(job.paths["checkpoint"]), Path(job.paths["output"]))
        else:
            status = train(config, world, stop, ranked=job.ranked)
        with stop.deferred():
            world.close()
    except BaseException as error:
        failures.end_job(error)
    gc.freeze()  # or the interpreter spends seconds collecting the libraries on its way out
    return status


if __name__ == "__main__":
    sys.exit(run_rank(from_plain(Job, take_over(sys.argv[1]))))
