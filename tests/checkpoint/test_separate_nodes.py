"""Nodes with their own disks, host names and network stacks, which have only an S3 server in common."""

import shutil
import sys
from contextlib import ExitStack

import pytest

from tests.support import s3
from tests.support.compare import assert_follows
from tests.support.hosts import hosts
from tests.support.processes import running, wait_for
from tests.support.ranks import Run

MOUNT = 'mount --bind "$1" "$2" && shift 2 && exec "$@"'
MAKE_BUCKET = "import s3fs; s3fs.S3FileSystem().mkdir('runs')"


def has_line(file, words):
    return file.is_file() and words in file.read_text()


@pytest.mark.wide
@pytest.mark.timeout(900)
def test_the_node_of_rank_0_is_lost_with_its_disk_and_the_other_finishes(quick, base, images, expected, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    disks = [tmp_path / f"disk{number}" for number in range(2)]
    for disk in disks:
        shutil.copytree(base, disk / "base")
        shutil.copytree(images, disk / "images")
    settings = [setting for setting in quick if not setting.startswith("output_dir")]
    settings += [f"pipeline.path={scratch / 'base'}", f"data.path={scratch / 'images'}", "checkpoint.every=2"]
    settings += ["checkpoint.dir=s3://runs/job"]
    with hosts(3) as (*nodes, server), ExitStack() as stack, ExitStack() as lost:
        store, log = s3.environment_for(f"http://{server.address}:5000"), tmp_path / "log"
        moto = server.command(sys.executable, "-m", "moto.server", "-H", server.address, "-p", "5000")
        serving = stack.enter_context(running(*moto, log=tmp_path / "server.log"))
        wait_for(lambda: has_line(tmp_path / "server.log", "Running on"), serving, tmp_path / "server.log")
        with running(*server.command(sys.executable, "-c", MAKE_BUCKET), log=log, **store) as making:
            assert making.wait() == 0, log.read_text()

        job = store | {"JOB_ID": "job", "NODES": "1:2", "RANKS": "1", "HEAD": nodes[1].name}
        job |= {"RUNS": str(scratch), "XDG_CACHE_HOME": str(scratch / "cache"), "GLOO_SOCKET_IFNAME": None}
        commands = [
            node.command("sh", "-c", MOUNT, "sh", disk, scratch, "launch/torchrun.sh", *settings)
            for node, disk in zip(nodes, disks, strict=True)
        ]
        first = lost.enter_context(running(*commands[0], log=log, **job))
        second = stack.enter_context(running(*commands[1], log=log, **job))
        wait_for(lambda: has_line(disks[0] / "job" / "train.log", "Checkpoint 4 is committed"), first, log)
        assert not (disks[1] / "job").exists()
        lost.close()
        shutil.rmtree(disks[0])
        assert second.wait(600) == 0, log.read_text()
    for words in ("2 cpu device(s)", "1 cpu device(s)", "Resuming from s3://runs/job/step-"):
        assert words in log.read_text()
    assert_follows(Run(0, "", disks[1] / "job"), expected())
