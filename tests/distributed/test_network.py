"""Two nodes whose host names resolve to loopback, in network namespaces."""

import sys
from contextlib import ExitStack

import pytest

from tests.support.compare import assert_follows
from tests.support.hosts import hosts
from tests.support.processes import running
from tests.support.ranks import Run

JOIN = """
import os
from trainer.distributed.rendezvous import join_rendezvous
from trainer.distributed.watchdog import Watchdog
from trainer.training.assembly import open_world
from trainer.config.schema import Config

rendezvous, config = join_rendezvous(60), Config()
config.backend.name = "cpu"
world = open_world(config, rendezvous, Watchdog())
interfaces = world.gather(os.environ.get("GLOO_SOCKET_IFNAME"))
print(f"interfaces: {' '.join(interfaces)}")  # one write, since the nodes share a log
world.close()
"""


def run_together(commands, log, **variables):
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(running(*command, log=log, GLOO_SOCKET_IFNAME=None, **variables))
            for command in commands
        ]
        assert [node.wait(200) for node in nodes] == [0] * len(nodes), log.read_text()


@pytest.mark.slow
def test_ranks_that_know_rank_0_by_name_as_under_srun(tmp_path):
    with hosts(2) as nodes:
        commands = [node.command("env", f"RANK={n}", sys.executable, "-c", JOIN) for n, node in enumerate(nodes)]
        job = {"MASTER_ADDR": "node0", "MASTER_PORT": "29500", "WORLD_SIZE": "2"}
        run_together(commands, tmp_path / "log", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", **job)
    assert "interfaces: eth0 eth0" in (tmp_path / "log").read_text()


@pytest.mark.wide
def test_plain_torchrun(tmp_path):
    with hosts(2) as nodes:
        torchrun = sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--master-addr={nodes[0].address}"
        program = "--no-python", sys.executable, "-c", JOIN
        run_together(
            [node.command(*torchrun, f"--node-rank={n}", *program) for n, node in enumerate(nodes)], tmp_path / "log"
        )
    assert "interfaces: eth0 eth0" in (tmp_path / "log").read_text()


@pytest.mark.wide
def test_a_node_whose_head_never_starts_says_so(tmp_path):
    with hosts(2) as nodes:
        job = {"JOB_ID": "job", "NODES": "2", "HEAD": "node0", "WAIT": "2"}
        with running(*nodes[1].command("launch/torchrun.sh"), log=tmp_path / "log", **job) as node:
            assert node.wait(100) == 1
    assert "Nothing answered at node0:29500 within 2 s" in (tmp_path / "log").read_text()


@pytest.mark.wide
@pytest.mark.parametrize("by", ["name", "address"])
def test_the_torchrun_script_trains(by, quick, expected, tmp_path):
    settings = [setting for setting in quick if not setting.startswith("output_dir")]
    with hosts(2, know_each_other=by == "name") as nodes:
        job = {"JOB_ID": "job", "RUNS": str(tmp_path), "NODES": "2", "RANKS": "1", "HEAD": getattr(nodes[1], by)}
        run_together([node.command("launch/torchrun.sh", *settings) for node in nodes], tmp_path / "log", **job)
    assert_follows(Run(0, "", tmp_path / "job"), expected())
