"""Whatever goes wrong ends every rank with one message, and costs no checkpoint."""

import errno
import functools
import math
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
from torch.distributed.checkpoint import FileSystemWriter

from tests.support import faults, toys
from tests.support.compare import assert_follows, assert_metrics
from tests.support.faults import BeforeStep, Send
from tests.support.marks import wide
from tests.support.ranks import command, config_of, run_job, train
from trainer.checkpoint.manifest import find_damage
from trainer.checkpoint.saver import Saver
from trainer.cli.job import Job
from trainer.errors import TRUST_CODE


def only_error(run):
    assert run.output.count("error:") == 1, run.output
    assert "Traceback" not in run.output
    return run.output.split("error:")[1]


def kept(folder):
    return {path.name: find_damage(path) for path in (folder / "checkpoints").iterdir()}


@pytest.fixture(scope="module")
def stopped_run(shared_settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped") / "run"
    return train(*shared_settings, "train.stop_at=4", "checkpoint.every=2", f"output_dir={folder}").folder


@pytest.fixture
def checkpoints(stopped_run, tmp_path):
    """Those of steps 2 and 4, in the folder that `quick` trains into."""
    return shutil.copytree(stopped_run, tmp_path / "run") / "checkpoints"


def truncate(file):
    os.truncate(file, file.stat().st_size // 2)


def flip_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 4
    file.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "name", "words"),
    [
        wide(truncate, "__1_0.distcp", "bytes, not"),
        wide(os.remove, "__0_0.distcp", "missing"),
        (flip_bit, "__1_0.distcp", "checksum"),
    ],
)
def test_damaged_checkpoint_is_set_aside(damage, name, words, checkpoints, quick, expected):
    damage(checkpoints / "step-00000004" / name)
    run = train(*quick, "checkpoint.keep=1")
    assert f"step-00000004 is damaged: {name}" in run.output
    assert words in run.output
    assert kept(run.folder).keys() == {"step-00000004.damaged", "step-00000010"}
    assert_follows(run, expected())


def test_damage_to_any_file_is_found(checkpoints):
    checkpoint = checkpoints / "step-00000004"
    assert not find_damage(checkpoint)
    for file in list(checkpoint.iterdir()):
        content = file.read_bytes()
        for damage in (truncate, flip_bit, os.remove):
            damage(file)
            assert find_damage(checkpoint), (file.name, damage)
            file.write_bytes(content)


def test_no_whole_checkpoint_never_starts_over(checkpoints, quick):
    for checkpoint in checkpoints.iterdir():
        flip_bit(checkpoint / "state.json")
    run = train(*quick, status=2)
    assert "No checkpoint" in only_error(run)
    assert len(run.metrics) == 4
    assert kept(run.folder).keys() == {"step-00000002", "step-00000004"}


@pytest.mark.parametrize(("asynchronous", "rank"), [(True, 1), (False, 0)])
def test_write_fails_on_one_rank(asynchronous, rank, checkpoints, quick):
    settings = "checkpoint.every=2", "checkpoint.keep=1", f"checkpoint.asynchronous={asynchronous}"
    run = train(*quick, *settings, prepare=BeforeStep(5, rank, faults.fill_disk), status=1, seconds=60)
    assert f"rank {rank}: File too large" in only_error(run)
    assert kept(run.folder) == {"step-00000002": [], "step-00000004": []}


@pytest.mark.parametrize("folder", ["run", "run/checkpoints"])
def test_unwritable_folder_is_refused_before_training(folder, checkpoints, quick, tmp_path):
    (tmp_path / folder).chmod(0o555)
    run = train(*quick, prepare=faults.drop_privileges, status=2)
    (tmp_path / folder).chmod(0o755)
    assert "Permission denied" in only_error(run)
    assert len(run.metrics) == 4
    assert kept(run.folder) == {"step-00000002": [], "step-00000004": []}


@pytest.mark.smoke
def test_a_signal_to_one_rank_saves_and_stops_all(toy):
    for step, rank, number in [(2, 1, signal.SIGTERM), (4, 0, signal.SIGUSR1), (5, 1, signal.SIGINT)]:
        run = train(*toy, prepare=BeforeStep(step, rank, Send(number)), status=75)
        assert f"Stopped at step {step} of 6" in run.output
    run = train(*toy)
    assert_metrics(run, toys.fit(models := toys.start()))
    toys.assert_exported(run, models)


@pytest.mark.parametrize(
    ("fault", "words"), [(faults.stall, "Rank 1 has stalled"), wide(Send(signal.SIGSTOP), "Rank 1 has not answered")]
)
def test_stalled_rank_is_named(fault, words, toy):
    run = train(*toy, "backend.stall_seconds=3", ranks=3, prepare=BeforeStep(2, 1, fault), status=1, seconds=90)
    assert words in only_error(run)


def test_out_of_memory_lists_what_helps(toy):
    message = only_error(train(*toy, prepare=BeforeStep(2, 1, faults.exhaust_memory), status=1))
    assert "Rank 1 ran out of memory" in message
    assert "train.micro_batch_size" in message


def test_a_run_that_has_diverged_stops_and_keeps_its_earlier_checkpoints(quick):
    run = train(*quick, "models.unet.lr=1e30", "checkpoint.every=1", "checkpoint.keep=2", status=1)
    assert "At step 6, loss" in only_error(run)
    assert "from step 2 on" in only_error(run)
    assert len(run.metrics) == 5
    assert kept(run.folder).keys() == {"step-00000001", "step-00000002"}
    assert not (run.folder / "export").exists()


def save_slowly(fault, rank):
    def write(saver, *arguments, write=Saver._write):
        time.sleep(2)
        write(saver, *arguments)

    Saver._write = write
    fault(rank)


def raise_error(stepper):
    raise ValueError("on purpose")


def poison(stepper):
    stepper._task.weight = math.nan


@pytest.mark.parametrize("fault", [poison, raise_error, faults.exhaust_memory])
def test_a_save_in_flight_is_finished_when_a_later_step_fails(fault, toy):
    prepare = functools.partial(save_slowly, BeforeStep(3, 1, fault))
    run = train(*toy, "checkpoint.every=2", prepare=prepare, status=1)
    assert kept(run.folder) == {"step-00000002": []}


def die_inside_the_second_save(rank):
    def write_data(writer, *arguments, write_data=FileSystemWriter.write_data):
        written = write_data(writer, *arguments)
        if rank == 1 and "step-00000004" in str(writer.path):
            os.kill(os.getpid(), signal.SIGKILL)
        return written

    FileSystemWriter.write_data = write_data


def test_sigkill_inside_a_save_costs_only_that_save(toy):
    settings = *toy, "checkpoint.every=2", "checkpoint.keep=1"
    train(*settings, prepare=die_inside_the_second_save, status=-signal.SIGKILL)
    run = train(*settings)
    assert "step-00000002" in run.output
    assert_metrics(run, toys.fit(models := toys.start()))
    toys.assert_exported(run, models)
    assert kept(run.folder) == {"step-00000006": []}


def overflow_the_update(stepper):
    stepper._schedules["last"]._lr = 1e39


@pytest.mark.parametrize(("step", "checkpoints"), [(6, [5, 6]), (4, [3])])
def test_an_update_that_overflows_is_not_exported_and_replaces_no_checkpoint(step, checkpoints, toy):
    settings = *toy, "checkpoint.every=1", "checkpoint.keep=1", "schedule=constant"
    run = train(*settings, prepare=BeforeStep(step, None, overflow_the_update), status=1)
    assert "not finite" in only_error(run)
    assert kept(run.folder) == {f"step-{number:08d}": [] for number in checkpoints}
    assert not (run.folder / "export").exists()
    command("export", run.folder, TRUST_CODE, f"--step={checkpoints[0]}")


@pytest.mark.parametrize("mode", ["train", "lora", "merged"])
def test_an_export_whose_dtype_overflows_leaves_the_last_one(mode, quick, capsys):
    modes = [f"models.unet.mode={mode.replace('merged', 'lora')}", f"export.merge_lora={mode == 'merged'}"]
    run = train(*quick, *modes, "models.unet.lr=1e8", "train.steps=1", ranks=1)
    before = {file: file.read_bytes() for file in (run.folder / "export").rglob("*") if file.is_file()}
    command("export", run.folder, "--dtype=fp16", status=1)
    assert "overflows float16" in capsys.readouterr().err
    assert {file: file.read_bytes() for file in (run.folder / "export").rglob("*") if file.is_file()} == before


def test_ranks_that_start_late_with_their_own_default_share_one_folder(toy, tmp_path):
    job = Job(config_of(*toy, "train.steps=1"))
    run_job(job, 2, prepare=OwnFolder(job))
    assert [path.name for path in tmp_path.iterdir()] == ["run0"]


class OwnFolder:
    """As under torchrun, where each rank reads its own clock for the folder's name."""

    def __init__(self, job):
        self.job = job

    def __call__(self, rank):
        faults.start_late(rank)
        self.job.config.output_dir += str(rank)


def without_a_writable_cache_on_rank_1(rank):
    def mkdir(folder, *arguments, make=Path.mkdir, **options):
        if rank == 1 and "encoded" in folder.parts:
            raise PermissionError(errno.EACCES, "Permission denied")
        make(folder, *arguments, **options)

    Path.mkdir = mkdir


def test_a_cache_folder_that_only_another_node_cannot_write_to_is_bad_input(quick):
    run = train(*quick, "data.cache=true", prepare=without_a_writable_cache_on_rank_1, status=2)
    assert "data.cache_dir: cannot write to" in only_error(run)
