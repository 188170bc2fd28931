"""A rank uses its own cores: those that a scheduler has bound it to, or its share of those that all ranks have."""

import os
import sys
from dataclasses import dataclass

import pytest
import torch

from tests.support.faults import BeforeStep
from tests.support.marks import wide
from tests.support.processes import free_port, running
from tests.support.ranks import CONF, train
from tests.support.toys import Regression
from trainer.distributed import cores


@pytest.mark.parametrize(
    ("of_node", "limit", "share"),
    [
        ([range(4), range(4, 8), range(8, 12)], "max 100000", 4),
        ([range(12)] * 3, "max 100000", 4),
        ([range(12), range(12), range(12, 24), range(12, 24)], "max 100000", 6),  # bound to sockets
        ([range(2)] * 3, "max 100000", 1),
        ([range(64)] * 2, "600000 100000", 3),
    ],
)
def test_cores_are_divided_once(of_node, limit, share, tmp_path, monkeypatch):
    (tmp_path / "cpu.max").write_text(limit)
    monkeypatch.setattr(cores, "_CPU_LIMIT", tmp_path / "cpu.max")
    assert cores.share_of_cores(set(of_node[0]), [set(own) for own in of_node]) == share


def say_what_is_used(stepper):
    print(f"{torch.get_num_threads()} threads, {stepper._task.config.data.workers} workers", flush=True)


def bind_to_four_cores(rank):
    """As srun does, on a larger machine than a test has."""
    del os.environ["OMP_NUM_THREADS"]
    os.sched_getaffinity = lambda pid: set(range(4 * rank, 4 * rank + 4))
    cores._CPU_LIMIT = CONF / "none"
    BeforeStep(1, None, say_what_is_used)(rank)


def test_bound_ranks_use_all_of_their_cores(toy):
    run = train(*toy, "train.steps=1", "data.workers=auto", prepare=bind_to_four_cores)
    assert run.output.count("4 threads, 3 workers") == 2


@dataclass
class SaysThreads(Regression):
    def loss(self, models, batch, phase):
        print(f"{torch.get_num_threads()} threads", flush=True)
        return super().loss(models, batch, phase)


SIX_CORES = """
import os, pathlib
from trainer.distributed import cores
from trainer.cli import main
os.sched_getaffinity, cores._CPU_LIMIT = lambda pid: set(range(6)), pathlib.Path("none")
raise SystemExit(main())
"""


@pytest.mark.slow
@pytest.mark.parametrize(("given", "threads"), [(None, 3), wide("1", 1)])
def test_torchruns_one_thread_is_replaced_but_not_the_users(given, threads, toy, tmp_path):
    (script := tmp_path / "six_cores.py").write_text(SIX_CORES)
    torchrun = sys.executable, "-m", "trainer.distributed.torchrun", "--nproc-per-node=2", "--rdzv-backend=c10d"
    torchrun += f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"
    job = *toy, f"--config-dir={CONF}", f"task._target_={__name__}.SaysThreads", "train.steps=1", "fsdp.offload=true"
    log, variables = tmp_path / "log", {"OMP_NUM_THREADS": given, "PYTHONPATH": str(CONF.parents[1])}
    with running(*torchrun, script, *job, log=log, **variables) as process:
        assert process.wait(200) == 0, log.read_text()
    assert log.read_text().count(f"{threads} threads") == 2
