"""How many of a node's cores are a rank's own, whether a scheduler has bound the ranks or they share all cores."""

import contextlib
import math
import os
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

_CPU_LIMIT = Path("/sys/fs/cgroup/cpu.max")


def allowed_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def share_of_cores(own: set[int], of_node: Sequence[set[int]]) -> int:
    """Each core is divided among the ranks that may run on it. `of_node` has every rank's cores, `own` among them."""
    users = Counter(core for cores in of_node for core in cores)
    share = sum(Fraction(1, users[core]) for core in own)
    return max(1, math.floor(min(share, _container_limit() / len(of_node))))


def _container_limit() -> float:
    """A container sees all of its host's cores, however few it may use at once."""
    try:
        quota, period = _CPU_LIMIT.read_text().split()
        return int(quota) / int(period)
    except (OSError, ValueError):  # the quota is "max"
        return math.inf


def use_threads(count: int) -> None:
    """For torch's operators on the host, such as an offloaded optimizer's, unless the user has chosen a number."""
    import psutil  # here, since the launcher needs the rest of this module without them
    import torch

    environment = dict(os.environ)
    if "TORCHELASTIC_RUN_ID" in environment:
        # torchrun makes OMP_NUM_THREADS 1 where it is not set. What torchrun was started with is the user's.
        with contextlib.suppress(psutil.Error):
            given = psutil.Process(os.getppid()).environ()
            if "OMP_NUM_THREADS" not in given and environment.get("OMP_NUM_THREADS") == "1":
                del environment["OMP_NUM_THREADS"]
    if not environment.keys() & {"OMP_NUM_THREADS", "MKL_NUM_THREADS"}:
        torch.set_num_threads(count)
