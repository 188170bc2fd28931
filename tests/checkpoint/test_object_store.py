"""`checkpoint.dir` on a real S3 server: machines that share nothing else."""

import asyncio
import errno
import functools
import json
import os
import random
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.cli.test_sweep import sweep
from tests.support import s3, toys
from tests.support.compare import assert_follows, assert_identical, assert_metrics
from tests.support.faults import BeforeStep, Send
from tests.support.marks import wide
from tests.support.proxy import FAULTS, Proxy, at_random
from tests.support.ranks import command, exported_weights, read_metrics, train
from tests.training.test_failures import die_inside_the_second_save, only_error
from trainer.checkpoint import store as lease
from trainer.checkpoint.manifest import find_damage, write_file, write_manifest
from trainer.errors import InputError
from trainer.storage.folders import folder_at
from trainer.storage.urls import cause_of
from trainer.training import checkpoint_dir


@pytest.fixture
def url(bucket):
    return f"{bucket}/runs/first"


@pytest.fixture
def remote(toy, url):
    return [*toy, f"checkpoint.dir={url}", "checkpoint.every=2"]


@pytest.fixture
def store(s3_endpoint):
    return s3.client(s3_endpoint)


def kept(url):
    folder = folder_at(url)
    return {name: find_damage(folder / name) for name in folder.list().names if name.startswith("step-")}


def assert_is_the_toy_run(run):
    assert_metrics(run, toys.fit(models := toys.start()))
    toys.assert_exported(run, models)


def small_blocks(rank):
    checkpoint_dir.BLOCK_BYTES = 500


def test_a_run_loses_its_disks_and_resumes_on_three_ranks(quick, url, store, expected, tmp_path, forked_ranks):
    settings = *quick, f"checkpoint.dir={url}", "checkpoint.every=2", "checkpoint.keep=2"
    settings += "sample.every=4", "sample.steps=1", "sample.prompts=cat", f"data.cache_dir={tmp_path / 'cache'}"
    first = train(*settings, "train.stop_at=5", prepare=small_blocks)
    assert not (first.folder / "checkpoints").exists()
    before, grid = first.metrics, (first.folder / "samples" / "step-00000004.png").read_bytes()
    for folder in list(tmp_path.iterdir()):
        shutil.rmtree(folder)

    run = train(*settings, ranks=3, prepare=small_blocks)
    assert f"Resuming from {url}/step-00000005" in run.output
    assert_follows(run, expected())
    assert run.metrics[:5] == before
    assert (run.folder / "samples" / "step-00000004.png").read_bytes() == grid
    assert kept(url) == {"step-00000008": [], "step-00000010": []}
    assert len(store.glob(f"{url}/step-00000010/*.distcp")) == 3

    command("export", url, "-o", tmp_path / "from_url")
    command("export", run.folder, "--step=10", "-o", tmp_path / "from_folder")
    for name in ("from_url", "from_folder"):
        assert_identical(exported_weights(tmp_path / name), run.weights)
    command("sample", f"{url}/step-00000008", "owl", "-o", tmp_path / "owls")
    assert (tmp_path / "owls" / "step-00000008-1" / "grid.png").is_file()

    written = [store.cat(name) for name in store.find(url)] + [run.output.encode()]
    written += [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    for name in ("AWS_SECRET_ACCESS_KEY", "AWS_ACCESS_KEY_ID"):
        assert not any(os.environ[name].encode() in content for content in written)


@pytest.mark.smoke
def test_a_kill_inside_a_save_and_a_finished_run_on_a_new_machine(remote, url, tmp_path):
    settings = *remote, "checkpoint.keep=1"
    train(*settings, prepare=die_inside_the_second_save, status=-signal.SIGKILL)
    assert kept(url).keys() == {"step-00000002", "step-00000004", "step-00000004.unfinished"}
    run = train(*settings, f"output_dir={tmp_path / 'second'}", ranks=1)
    assert "damaged" not in run.output
    assert_is_the_toy_run(run)
    assert kept(url) == {"step-00000006": []}
    for folder in ("run", "third"):  # one has the metrics of the killed attempt, and the other has none
        again = train(*settings, f"output_dir={tmp_path / folder}", ranks=1)
        assert "already finished" in again.output
        assert again.metrics == run.metrics
        assert_identical(again.weights, run.weights)


def test_damage_in_the_store_is_set_aside_and_other_files_stay(remote, url, store):
    train(*remote, "train.stop_at=4", ranks=1)
    mine = {f"{url}/step-00000002/notes.txt": b"mine", f"{url}/step-00000004/notes.txt": b"mine", f"{url}/a": b"mine"}
    store.pipe(mine)
    store.pipe(shard := f"{url}/step-00000004/__0_0.distcp", store.cat(shard)[::-1])
    run = train(*remote, "checkpoint.keep=1", ranks=1)
    assert "step-00000004 is damaged: __0_0.distcp does not match its checksum" in run.output
    assert_is_the_toy_run(run)
    assert store.exists(f"{url}/step-00000004.damaged/manifest.json")
    assert not store.exists(f"{url}/step-00000002/manifest.json")
    assert {name: store.cat(name) for name in mine} == mine


def test_a_fresh_machine_takes_the_class_images_that_the_run_began_with(quick, url, tmp_path):
    settings = [setting for setting in quick if not setting.startswith("+experiment")]
    settings += ["+experiment=dreambooth", "task.instance_prompt=cat", "task.class_prompt=dog", "task.class_images=3"]
    settings += [f"checkpoint.dir={url}", "train.steps=2"]
    first = train(*settings, "sample.steps=1", "train.stop_at=1", ranks=1)
    second = train(*settings, "sample.steps=2", f"output_dir={tmp_path / 'second'}")
    images = [{file.name: file.read_bytes() for file in run.folder.glob("class_images/*")} for run in (first, second)]
    assert (len(images[0]), len(second.losses)) == (3, 2)
    assert images[0] == images[1]
    assert "has no effect" not in first.output


def test_a_url_may_be_typed_in_several_ways(bucket, capsys):
    typed = folder_at(f"{bucket.replace('s3', 'S3', 1)}//runs//first/")
    typed.overwrite("file", b"four")
    assert (str(typed), typed.list().sizes) == (f"{bucket}/runs/first", {"file": 4})
    for arguments in (["+experiment=vae", "checkpoint.dir=s3:/bucket/run"], ["export", "s3:/bucket/run"]):
        command(*arguments, status=2)
        assert "A URL starts with two slashes: s3://" in capsys.readouterr().err


def test_init_from_a_url(remote, toy, url, tmp_path):
    first = train(*remote, ranks=1)
    settings = f"checkpoint.init_from={url}", f"output_dir={tmp_path / 'second'}", "models.last.lr=1e-30"
    train(*toy, *settings, "train.stop_at=2", ranks=1)
    second = train(*toy, *settings, ranks=1)
    assert torch.equal(second.weights["last.weight"], first.weights["last.weight"])


def test_another_location_never_costs_a_folder_its_run(remote, toy, url, tmp_path):
    local = train(*toy, "train.stop_at=2", ranks=1)
    before = local.metrics
    assert "holds a run whose checkpoints are in" in only_error(train(*remote, ranks=1, status=2))
    other = f"output_dir={tmp_path / 'other'}"
    train(*remote, other, "train.stop_at=4", ranks=1)
    assert "holds a run whose checkpoints are in" in only_error(train(*remote, ranks=1, status=2))
    assert f"set checkpoint.dir={url}" in only_error(train(*toy, other, ranks=1, status=2))
    assert f"{url} holds a run with other settings" in only_error(
        train(*remote, other, "train.batch_size=2", ranks=1, status=2)
    )
    assert (local.metrics, len(read_metrics(tmp_path / "other"))) == (before, 4)


def test_checkpoints_that_are_copied_to_a_store_resume_there(remote, toy, url, store):
    local = train(*toy, "train.stop_at=2", ranks=1)
    store.put(str(local.folder / "checkpoints"), url, recursive=True)
    assert_is_the_toy_run(train(*remote, ranks=1))


@pytest.mark.parametrize(
    ("place", "environment", "words"),
    [
        ("s3://no-such-bucket/run", {}, "bucket does not exist"),
        wide("s3://bucket/run", {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "Unable to locate credentials"),
        wide("s3://bucket/run", {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{s3.free_port()}"}, "Could not connect"),
        wide("s4://bucket/run", {}, "Protocol not known: s4"),
        wide("memory://run", {}, "another store for rank 1"),
    ],
)
def test_a_wrong_store_is_refused_at_the_start(place, environment, words, toy, bucket, tmp_path):
    run = train(*toy, f"checkpoint.dir={place}", environment=environment | {"HOME": str(tmp_path)}, status=2)
    assert words in only_error(run)
    assert not run.folder.exists()


@pytest.mark.wide
def test_a_wrong_key_is_refused_at_the_start(toy):
    with s3.s3_server(checks_keys=True) as endpoint:
        run = train(*toy, "checkpoint.dir=s3://bucket/run", environment=s3.environment_for(endpoint), status=2)
    assert "Access Key Id you provided does not exist" in only_error(run)


def test_a_file_of_several_parts_is_written_once(url):
    folder, content = folder_at(url), random.Random(0).randbytes(1 << 20) * 55
    write_manifest(folder, write_file(folder, "__0_0.distcp", content))
    with pytest.raises(FileExistsError):
        write_file(folder, "__0_0.distcp", content[::-1])
    assert find_damage(folder) == []
    assert folder.read("__0_0.distcp") == content


def test_a_write_that_fails_leaves_no_file(url):
    with pytest.raises(OSError, match="interrupted"), (folder := folder_at(url)).create("shard") as file:
        file.write(b"half")
        raise ValueError("interrupted")
    del file
    assert not folder.list().names


def test_a_live_job_in_another_container_with_this_host_name_keeps_its_lease(tmp_path, monkeypatch):
    (ended := subprocess.Popen(["true"])).wait()  # so no process here has its id
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.1)
    with monkeypatch.context() as container:
        container.setattr(os, "getpid", lambda: ended.pid)
        container.setattr(lease, "_process_table", lambda: "another")
        first = lease.Lease(folder_at(tmp_path))
    with pytest.raises(InputError, match="Another run is using"):
        lease.Lease(folder_at(tmp_path))
    first.release()


@pytest.mark.parametrize(
    "arguments",
    [
        ["+experiment=vae", "checkpoint.dir=s3://key:hunter2/x@bucket/run"],
        ["+experiment=vae", "checkpoint={init_from: 'https://host/run?X-Amz-Signature=hunter2'}", "--cfg=job"],
        ["-m", "+experiment=vae", "seed=0,1", "data.path=s3://key:hunter2@bucket/data"],
        ["export", "s3://key:hunter2@bucket/run"],
    ],
)
def test_a_url_with_a_secret_is_refused_and_not_repeated(arguments, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command(*arguments, status=2)
    output = "".join(capsys.readouterr())
    assert "holds a password" in output
    assert "hunter2" not in output
    assert not list(tmp_path.iterdir())


def test_a_message_leaves_out_the_password_of_an_endpoint():
    error = ValueError("Invalid endpoint: http://me:hunter2@store/a")
    assert str(InputError(cause_of(error))) == "ValueError: Invalid endpoint: http://***:***@store/a"


def test_a_url_as_output_dir_is_refused(capsys):
    command("+experiment=vae", "output_dir=s3://bucket/run", status=2)
    assert "checkpoint.dir=s3://bucket/run" in capsys.readouterr().err


def retry_at_once(rank):
    """The libraries still decide what to retry, and how often."""
    sleep = asyncio.sleep
    asyncio.sleep = lambda seconds, *result: sleep(min(seconds, 0.01), *result)


def test_behind_a_failing_proxy(remote, url, s3_endpoint, tmp_path):
    with Proxy(s3_endpoint, at_random(0.1, seed=0)) as proxy:
        options = {"environment": s3.environment_for(proxy.endpoint), "prepare": retry_at_once}
        train(*remote, "train.stop_at=2", **options)
        run = train(*remote, f"output_dir={tmp_path / 'second'}", "checkpoint.every=0", **options)
    assert_is_the_toy_run(run)
    assert kept(url) == {"step-00000002": [], "step-00000006": []}
    assert len(proxy.counts.keys() & FAULTS) >= 3


def test_a_store_that_fails_for_good_costs_no_checkpoint(remote, url, s3_endpoint):
    def refusing(method, name):
        return lambda used, path: "503" if used == method and name in path else None

    with Proxy(s3_endpoint, refusing("PUT", "step-00000004/manifest.json")) as proxy:
        options = {"environment": s3.environment_for(proxy.endpoint) | {"AWS_MAX_ATTEMPTS": "1"}, "status": 1}
        options["prepare"] = retry_at_once
        run = train(*remote, "checkpoint.keep=1", **options)
        assert "Cannot save the checkpoint of step 4" in only_error(run)
        proxy.choose = refusing("GET", "step-00000002/__0_0.distcp")
        assert "reduce your request rate" in only_error(train(*remote, ranks=1, **options))
    assert kept(url) == {"step-00000002": []}


def wait_at(file, stepper):
    Path(file).touch()
    while Path(file).exists():
        threading.Event().wait(0.05)


def wait_for(condition, running):
    while not condition():
        assert not running.done(), running.result().output
        threading.Event().wait(0.05)


def renewing_often(then, rank):
    """The second job waits for a renewal, to learn that the first is alive."""
    store.RENEW_SECONDS = 0.2
    then(rank)


def test_a_second_job_is_refused_while_the_first_lives(remote, url, tmp_path):
    with ThreadPoolExecutor() as pool:
        pause = BeforeStep(3, 0, functools.partial(wait_at, mark := tmp_path / "waiting"))
        first = pool.submit(train, *remote, ranks=1, prepare=functools.partial(renewing_often, pause))
        wait_for(mark.exists, first)
        try:
            second = train(*remote, f"output_dir={tmp_path / 'second'}", ranks=1, status=2)
        finally:
            mark.unlink()
    assert f"Another run is using {url} (process" in only_error(second)
    assert_is_the_toy_run(first.result())


def freeze_before(name, mark, rank):
    """Rank 0 stops as a suspended machine does, inside the save of step 4."""
    from trainer.storage.folders import RemoteFolder

    def create(folder, file, create=RemoteFolder.create):
        if rank == 0 and (folder.name, file) == ("step-00000004", name):
            Path(mark).write_text(str(os.getpid()))
            Send(signal.SIGSTOP)(None)
        return create(folder, file)

    RemoteFolder.create = create


def impatient(rank):
    store.SILENCE_SECONDS = 0.2


@pytest.mark.parametrize("name", ["__0_0.distcp", wide("state.json"), wide("manifest.json")])
def test_a_job_that_was_taken_for_dead_damages_nothing(name, remote, url, tmp_path):
    settings, mark = (*remote, "checkpoint.keep=1"), tmp_path / "frozen"
    with ThreadPoolExecutor() as pool:
        first = pool.submit(train, *settings, prepare=functools.partial(freeze_before, name, mark), status=1)
        wait_for(lambda: mark.exists() and mark.read_text(), first)
        settings += (f"output_dir={tmp_path / 'second'}",)
        try:
            train(*settings, "train.stop_at=4", ranks=1, prepare=impatient)
        finally:
            os.kill(int(mark.read_text()), signal.SIGCONT)
    assert "has taken over" in only_error(first.result())
    assert kept(url) == {"step-00000004": []}
    assert_is_the_toy_run(train(*settings, ranks=1))


def refuse_renames_under(folder, rank):
    def refusing(rename, source, target, **options):
        if str(source).startswith(str(folder)):
            raise OSError(errno.ENOTSUP, "Operation not supported")
        return rename(source, target, **options)

    os.rename, os.replace = (functools.partial(refusing, rename) for rename in (os.rename, os.replace))


@pytest.mark.parametrize("is_default", [True, wide(False)])
def test_a_mounted_bucket_needs_no_rename(is_default, toy, tmp_path):
    folder = tmp_path / "run" / "checkpoints" if is_default else tmp_path / "mount"
    settings = *toy, "checkpoint.every=1", "checkpoint.keep=2", *[f"checkpoint.dir={folder}"] * (not is_default)
    prepare = functools.partial(refuse_renames_under, folder)
    train(*settings, "train.stop_at=4", prepare=prepare)
    (folder / "step-00000004" / "manifest.json").unlink()
    run = train(*settings, prepare=prepare, ranks=1)
    assert "manifest.json is missing" in run.output
    assert_is_the_toy_run(run)
    assert kept(folder).keys() == {"step-00000004.damaged", "step-00000005", "step-00000006"}


@pytest.mark.wide
def test_each_job_of_a_sweep_has_its_own_place(url, store, tmp_path, forked_ranks):
    settings = "devices=1", "seed=0,1", "train.steps=2", f"checkpoint.dir={url}"
    first, again = (sweep(tmp_path / name, *settings) for name in ("first", "again"))
    assert first == again
    for seed in (0, 1):
        assert (
            json.loads(store.cat(f"{url}/seed={seed}/step-00000002/state.json"))["identity"]["config"]["seed"] == seed
        )
