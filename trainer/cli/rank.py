"""One rank of a job, whether our launcher or torchrun started it."""

import gc
import os
import sys
from pathlib import Path

from trainer.cli.job import Job, quieten_before_imports
from trainer.config.handover import take_over
from trainer.distributed.signals import StopRequest
from trainer.fields import allow_imports, from_plain


def run_rank(job: Job) -> int:
    stop = StopRequest()
    allow_imports(job.config.import_paths)
    gc.disable()  # until the libraries are imported: see `open_task`
    quieten_before_imports()
    if os.environ.get("LOCAL_RANK", "0") != "0":
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

    from trainer.cli.train import train
    from trainer.data.loader import worker_count
    from trainer.distributed.cores import use_threads
    from trainer.distributed.rendezvous import join_rendezvous
    from trainer.distributed.watchdog import Failures, Watchdog
    from trainer.reporting.console import capture_library_logs
    from trainer.storage.folders import folder_at
    from trainer.training.assembly import open_world

    capture_library_logs()
    config, failures = job.config, Failures(int(os.environ["RANK"]))
    try:
        rendezvous = join_rendezvous(config.backend.stall_seconds)
        failures.store = rendezvous.side_channel()
        watchdog = Watchdog()
        watchdog.start(rendezvous, config.backend.stall_seconds, failures.end_job)
        with watchdog.patient():
            world = open_world(config, rendezvous, watchdog)
        use_threads(world.cores)
        world.from_main(job.check)
        # Under torchrun each rank composed its own config, with its own clock in the default folder's name.
        config.output_dir = world.from_main(lambda: config.output_dir)
        config.data.workers = worker_count(config.data.workers, world)
        if job.command == "sample":
            from trainer.cli.train import sample

            status = sample(config, world, folder_at(job.paths["checkpoint"]), Path(job.paths["output"]))
        else:
            status = train(job, world, stop)
        with stop.deferred():
            world.close()
    except BaseException as error:
        failures.end_job(error)
    gc.freeze()  # or the interpreter spends seconds collecting the libraries on its way out
    return status


if __name__ == "__main__":
    sys.exit(run_rank(from_plain(Job, take_over(sys.argv[1]))))
