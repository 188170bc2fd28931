"""A real Slurm cluster of its own for a test: munged, slurmctld, and a slurmd on each of `hosts`."""

import os
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support.hosts import hosts
from tests.support.processes import ROOT, running

CONFIG = """
ClusterName=test
SlurmctldHost=node0({controller})
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket,cred_expire=10  # a requeued job waits for its credential to expire
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
MessageTimeout=60
GresTypes=gpu
{nodes}
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Slurm:
    def __init__(self, nodes, folder):
        self.nodes, self.log = nodes, folder / "log"
        self._environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}

    def run(self, *words, **variables):
        command, environment = self.nodes[0].command(*words), self._environment | variables
        result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr + self.log.read_text()
        return result.stdout.strip()

    def job(self, number):
        """As `scontrol show job` describes it."""
        words = self.run("scontrol", "--oneliner", "show", "job", number).split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def wait_for(self, condition, seconds=200):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.5)


@contextmanager
def slurm_cluster(count):
    """Skips the test where Slurm is not installed. One node talks over its loopback."""
    if missing := [name for name in ("munged", "slurmctld", "slurmd", "sbatch") if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}")
    with hosts(count) as nodes, ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # short, since it holds sockets
        addresses = [node.address for node in nodes] if count > 1 else ["127.0.0.1"]
        lines = [f"NodeName={n.name} NodeAddr={a} CPUs=8" for n, a in zip(nodes, addresses, strict=True)]
        (folder / "slurm.conf").write_text(
            CONFIG.format(folder=folder, controller=addresses[0], nodes="\n".join(lines))
        )
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # none is used, but slurmd looks for one
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        slurm = Slurm(nodes, folder)

        def start(node, *words):
            stack.enter_context(running(*node.command(*words), log=slurm.log, SLURM_CONF=str(folder / "slurm.conf")))

        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        start(nodes[0], "munged", "--foreground", "--force", *(f"--{o}={folder}/munge.{e}" for o, e in files.items()))
        slurm.wait_for((folder / "munge.socket").exists, 30)
        start(nodes[0], "slurmctld", "-D")
        for node in nodes:
            start(node, "slurmd", "-D")
        slurm.wait_for(lambda: slurm.run("sinfo", "--noheader", "--format=%t") == "idle", 60)
        try:
            yield slurm
        finally:  # a job's processes are not the daemons' children
            slurm.run("scancel", "--partition=all")
            slurm.wait_for(lambda: not slurm.run("squeue", "--noheader"), 90)
