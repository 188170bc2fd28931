"""The libraries are imported inside the fixtures, since xdist's controller reads this file too and needs none."""

import functools
import gc
import os
import uuid

import pytest

os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ |= {"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1"}
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HF_HUB_DISABLE_TELEMETRY": "1"}
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # or `datasets` would tell a host that is not the hub
os.environ["OMP_NUM_THREADS"] = "1"  # the models are tiny, and the ranks need the cores
os.environ["OMP_WAIT_POLICY"] = "passive"  # for the tests that ask for more threads than there are cores
os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"
if hasattr(os, "SCHED_BATCH"):  # or gloo's thread, once woken, spins on a lock of the thread that it displaced
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
pytest.register_assert_rewrite("tests.support")


def pytest_addoption(parser):
    parser.addoption("--smoke", action="store_true", help="of each file, the tests marked smoke, or the first not slow")


def pytest_configure(config):
    config.addinivalue_line("markers", "smoke: stands for its file in `make test-quick`")
    config.addinivalue_line("markers", "slow: takes too long to stand for its file in `make test-quick`")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Each pass of the garbage collector over the imported libraries would take most of a second."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(trylast=True)  # after -m and -k
def pytest_collection_modifyitems(config, items):
    """A new file is in `make test-quick` without anyone having to list it."""
    if not config.getoption("smoke"):
        return
    by_file = {}
    for item in items:
        if not item.get_closest_marker("slow"):
            by_file.setdefault(item.path, []).append(item)
    chosen = []
    for tests in by_file.values():
        chosen += [test for test in tests if test.get_closest_marker("smoke")] or tests[:1]
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = chosen


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    from tests.support import tiny

    folder = tmp_path_factory.mktemp("base")
    tiny.tiny_pipeline().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """Thirteen, so that an epoch ends with a short batch and ten steps cross several epochs."""
    from tests.support import tiny

    return tiny.write_images(tmp_path_factory.mktemp("images"), 13)


@pytest.fixture(scope="session")
def shared_settings(base, images):
    """The run that `reference.train` repeats."""
    from tests.support import reference, tiny

    return [
        "+experiment=sd_unet_te",
        "pipeline=sd15",
        "backend=cpu",
        "backend.shared_memory=false",  # gloo's own collectives are the nearest to NCCL's
        f"pipeline.path={base}",
        f"data.path={images}",
        f"data.resolution={tiny.SIDE}",
        "data.workers=0",
        "train.steps=10",
        "train.batch_size=6",
        f"train.max_grad_norm={reference.MAX_NORM}",
        f"optimizer.eps={reference.EPS}",
        "schedule=cosine",
        "schedule.warmup_steps=3",
        "sample.every=0",
        *(f"models.{name}.lr={rate}" for name, rate in reference.RATES.items()),
    ]


@pytest.fixture
def settings(shared_settings, tmp_path):
    return [*shared_settings, f"output_dir={tmp_path / 'run'}"]


@pytest.fixture
def quick(settings):
    """For tests that are not about sharding: one unit a model is the fastest on gloo."""
    from tests.support import reference

    return [*settings, *(f"models.{name}.wrap.policy=whole" for name in reference.RATES)]


@pytest.fixture
def toy(tmp_path):
    return ["+experiment=toy", f"output_dir={tmp_path / 'run'}"]


@pytest.fixture(scope="session")
def expected(base, images):
    from tests.support import reference

    return functools.cache(functools.partial(reference.train, base, images))


@pytest.fixture
def forked_ranks(monkeypatch):
    """For tests of a command that are not about the launcher: each of its ranks is spared 10 s of imports."""
    from tests.support.ranks import launch_forked

    monkeypatch.setattr("trainer.cli.launcher.launch", launch_forked)


@pytest.fixture(scope="session")
def s3_endpoint():
    from tests.support import s3

    with s3.s3_server() as endpoint:
        yield endpoint


@pytest.fixture
def bucket(s3_endpoint, monkeypatch):
    """The URL of an empty bucket, which this process and its ranks can reach."""
    from tests.support import s3

    for name, value in s3.environment_for(s3_endpoint).items():
        monkeypatch.setenv(name, value)
    s3.client(s3_endpoint).mkdir(name := f"bucket-{uuid.uuid4().hex[:12]}")
    return f"s3://{name}"
