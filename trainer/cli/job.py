"""A command that needs ranks: it joins those of torchrun, or starts this node's own."""

import os
import sys
from dataclasses import asdict, dataclass, field

from trainer.config.checks import check_for_xla
from trainer.config.handover import hand_over
from trainer.config.schema import Config
from trainer.distributed.signals import exit_with_parent
from trainer.errors import EXIT_RESTART
from trainer.targets import allow_imports


@dataclass
class Job:
    config: Config
    command: str = "train"
    paths: dict[str, str] = field(default_factory=dict)
    given: list[str] = field(default_factory=list)
    """The keys that the user typed."""
    in_sweep: bool = False


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))


def start(job: Job) -> int:
    """Joins the ranks that torchrun started, or starts this node's own. Returns the exit status."""
    allow_imports(job.config.import_paths)
    if under_torchrun():
        if "TORCHELASTIC_RUN_ID" in os.environ:  # a shell that set the variables by hand may rightly exit first
            exit_with_parent(os.getppid())
        from trainer.cli.rank import run_rank

        return run_rank(job)

    from trainer.cli.checks import check_before_launch, warn_of_unused
    from trainer.cli.launcher import launch
    from trainer.distributed.devices import local_ranks, resolve_backend

    warn_of_unused(job.config, job.given)
    check_before_launch(job.config, training=job.command == "train")
    backend = resolve_backend(job.config.backend)
    if backend == "xla":
        check_for_xla(job.config)
    ranks = local_ranks(backend, job.config.devices)
    with hand_over(asdict(job) | {"given": []}, job.config) as file:
        while (status := launch(["-m", "trainer.cli.rank", file], ranks)) == EXIT_RESTART:
            print("Starting again, from the last checkpoint if there is one.", file=sys.stderr)
    return status
