"""The real command, with its own launcher, under torchrun and under the scripts in launch/."""

import functools
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
import yaml

from benchmarks import kills
from tests.cli import light_job
from tests.support.compare import assert_follows
from tests.support.processes import ROOT, free_port, running, steps_done, wait_for
from tests.support.ranks import Run, config_of, train

HEAVY = {
    "diffusers",
    "transformers",
    "peft",
    "torchao",
    "huggingface_hub",
    "datasets",
    "boto3",
    "wandb",
    "pyarrow",
    "PIL",
}
ODD_SETTING = 'sample.prompts=it\'s $(touch x) a `cat`; "big"'


def test_ctrl_c_saves_and_leaves_no_process_and_a_live_run_holds_its_folder(tmp_path):
    log, folder = tmp_path / "log", tmp_path / "run"
    settings = [
        *light_job.SETTINGS,
        f"output_dir={folder}",
        "train.steps=1000000",
        "backend.tune=false",
        "data.workers=1",
    ]
    with running(sys.executable, "-m", "trainer", *settings, log=log) as launcher:
        wait_for(lambda: steps_done(folder) > 1, launcher, log)
        family = psutil.Process(launcher.pid).children(recursive=True)
        assert "Another run is using" in train(*settings, status=2, ranks=1).output
        launcher.send_signal(signal.SIGINT)
        assert launcher.wait(60) == 75
    assert len(family) == 4
    psutil.wait_procs(family, timeout=2)
    assert not any(map(kills.is_alive, family))
    assert (folder / "checkpoints" / f"step-{steps_done(folder):08d}").is_dir()
    assert "Traceback" not in log.read_text()


def test_a_small_job_imports_only_what_it_uses(tmp_path):
    launcher = "import sys, trainer.cli; status = trainer.cli.main(); print(*sys.modules); sys.exit(status)"
    settings = *light_job.SETTINGS, f"output_dir={tmp_path / 'run'}", "devices=1", "train.steps=2"
    log, modules = tmp_path / "log", tmp_path / "modules"
    with running(sys.executable, "-c", launcher, *settings, log=log, MODULES_FILE=str(modules)) as process:
        assert process.wait(200) == 0, log.read_text()
    of_launcher, of_rank = set(log.read_text().splitlines()[-1].split()), set(modules.read_text().split())
    assert "hydra" in of_launcher
    assert "torch" in of_rank
    assert of_launcher & {"torch", "numpy", "rich", *HEAVY} == set()
    assert of_rank & {"hydra", "trainer.planning", *HEAVY} == set()


def test_two_torchrun_nodes_train_as_one_device_does(tmp_path):
    settings, log = (*light_job.SETTINGS, "train.steps=4", "data.workers=0"), tmp_path / "log"
    node = two_nodes(tmp_path)
    script = "launch/torchrun.sh", *settings
    with running(*script, log=log, **node) as first, running(*script, log=log, **node) as second:
        alone = train(*settings, f"output_dir={tmp_path / 'alone'}", ranks=1)
        assert (first.wait(200), second.wait(60)) == (0, 0), log.read_text()
    assert "2 cpu device(s)" in log.read_text()
    spread = Run(0, "", tmp_path / "job")
    assert spread.losses == pytest.approx(alone.losses, rel=1e-6)
    torch.testing.assert_close(spread.weights, alone.weights)


def two_nodes(folder):
    """The variables of launch/torchrun.sh, for either node."""
    place = {"HEAD": "127.0.0.1", "ADDRESS": "127.0.0.1", "PORT": free_port()}
    return place | {"JOB_ID": "job", "RUNS": str(folder), "NODES": "2", "RANKS": "1"}


@pytest.mark.wide
def test_sigkill_inside_a_save_and_between_steps(tmp_path):
    counts = kills.measure(tmp_path, 1, ["save", "step"], seed=0)
    assert (counts["kills"], counts["runs that ended bit-identical"]) == (2, 1)


@pytest.mark.wide
def test_two_torchrun_nodes_survive_a_killed_worker(settings, expected, tmp_path):
    folder, log = tmp_path / "job", tmp_path / "log"
    node = two_nodes(tmp_path)
    script = "launch/torchrun.sh", *settings[:-1], "checkpoint.every=2", "train.micro_batch_size=1"
    with running(*script, log=log, **node) as first, running(*script, log=log, **node) as second:
        wait_for(lambda: any(folder.glob("checkpoints/step-*/manifest.json")), first, log)
        [worker] = psutil.Process(second.pid).children()
        worker.kill()
        assert (first.wait(200), second.wait(60)) == (0, 0), log.read_text()
    assert "Resuming from" in log.read_text()
    assert_follows(Run(0, "", folder), expected())


def test_nodes_that_see_different_folders_are_refused(toy, tmp_path):
    for rank in "01":
        (tmp_path / rank).mkdir()
    run = train(*toy, "output_dir=run", prepare=OwnDisk(tmp_path), status=2)
    assert "output_dir: run is another folder on" in run.output


def test_a_folder_that_a_node_has_missed_before_is_found_on_nfs(toy, tmp_path):
    train(*toy, "train.steps=1", prepare=functools.partial(remember_misses, tmp_path / "run"))


def remember_misses(folder, rank):
    """As nfs(5) describes a client: a name stays missing until the folder that holds it is opened again."""
    from trainer.distributed import world

    missed, exists, open_file = {folder} if rank else set(), Path.exists, os.open

    def opening(path, *args, **kwargs):
        missed.difference_update([name for name in missed if name.parent == path])
        return open_file(path, *args, **kwargs)

    Path.exists = lambda path: not missed & {path, *path.parents} and exists(path)
    os.open, world._NETWORK_DISK_SECONDS = opening, 0.5


class OwnDisk:
    def __init__(self, folder):
        self.folder = folder

    def __call__(self, rank):
        from trainer.distributed import world

        os.chdir(self.folder / str(rank))
        world._NETWORK_DISK_SECONDS = 0.5


def dry_run(*arguments, **variables):
    environment = os.environ | {"DRY_RUN": "1"} | variables
    return shlex.split(subprocess.check_output(arguments, env=environment, cwd=ROOT, text=True))


@pytest.mark.smoke
def test_slurm_dry_run():
    words = dry_run("launch/slurm.sh", "+experiment=vae", ODD_SETTING, SLURM_JOB_ID="5", RUNS="/my runs")
    assert words[0] == "srun"
    assert words[-5:] == ["-m", "trainer", "output_dir=/my runs/5", "+experiment=vae", ODD_SETTING]
    words = dry_run("launch/slurm.sh", SLURM_JOB_ID="5", SLURM_CPUS_PER_TASK="4", CHECKPOINTS="s3://bucket/runs/")
    assert "--cpus-per-task=4" in words[: words.index("bash")]
    assert words[-1] == "checkpoint.dir=s3://bucket/runs/5"


def test_tpu_dry_run_and_the_command_that_it_sends():
    tpu = {"TPU": "pod", "ZONE": "zone", "JOB_ID": "5", "HOSTS": "127.0.0.1;127.0.0.2", "CHECKOUT": str(ROOT)}
    words = dry_run("launch/tpu.sh", "+experiment=vae", ODD_SETTING, **tpu)
    assert words[:-1] == ["gcloud", "compute", "tpus", "tpu-vm", "ssh", "pod", "--zone=zone", "--worker=all"]
    on_host = dry_run("bash", "-c", words[-1].removeprefix("--command="))
    assert {"--nnodes=2", "--nproc-per-node=1", "--rdzv-endpoint=127.0.0.1:29500"} <= set(on_host)
    assert on_host[-4:] == ["output_dir=runs/5", "backend=xla", "+experiment=vae", ODD_SETTING]
    words = dry_run("launch/tpu.sh", CHECKPOINTS="gs://bucket/runs", **tpu)
    assert "checkpoint.dir=gs://bucket/runs/5" in dry_run("bash", "-c", words[-1].removeprefix("--command="))


def test_a_tpu_host_takes_the_checkouts_python_and_refuses_an_old_one(tmp_path):
    (tmp_path / "launch").symlink_to(ROOT / "launch")
    (tmp_path / ".venv" / "bin").mkdir(parents=True)
    python = tmp_path / ".venv" / "bin" / "python3"
    python.write_text(f'#!/bin/sh\nexec {sys.executable} -c "import sys; sys.version_info = (3, 10); $2"\n')
    python.chmod(0o755)
    tpu = {"TPU": "pod", "ZONE": "zone", "JOB_ID": "5", "HOSTS": "127.0.0.1", "CHECKOUT": str(tmp_path), "PYTHON": ""}
    on_host = dry_run("launch/tpu.sh", **tpu)[-1].removeprefix("--command=")
    result = subprocess.run(["bash", "-c", on_host], capture_output=True, text=True)
    assert (result.returncode, "is not Python 3.11 or newer" in result.stderr) == (2, True)


def test_kubernetes_job_agrees_with_itself():
    service, job = yaml.safe_load_all((ROOT / "launch" / "kubernetes.yaml").read_text())
    pod = job["spec"]["template"]["spec"]
    [container] = pod["containers"]
    variables = {entry["name"]: entry.get("value") for entry in container["env"]}
    assert int(variables["NODES"]) == job["spec"]["completions"] == job["spec"]["parallelism"]
    assert (
        variables["HEAD"].endswith(f".{service['metadata']['name']}")
        and pod["subdomain"] == service["metadata"]["name"]
    )
    assert config_of(*container["args"]).data.path == "/shared/photos"


@pytest.mark.parametrize("script", ["torchrun.sh", "slurm.sh", "tpu.sh"])
def test_a_script_without_its_variables_says_which(script):
    result = subprocess.run(
        [ROOT / "launch" / script], env={"PATH": os.environ["PATH"]}, capture_output=True, text=True
    )
    assert result.returncode != 0
    assert "Set " in result.stderr or "sbatch" in result.stderr
