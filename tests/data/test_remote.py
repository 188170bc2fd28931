"""Shards at a URL: the same run as from a disk, each shard fetched about once, through a bounded cache."""

import functools
import itertools
import multiprocessing
import operator
import os
import random
import re
import signal
import socket
import sys
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import s3, sources
from tests.support.marks import wide
from tests.support.ranks import train
from tests.support.released import FIXTURES
from tests.support.sources import read
from tests.support.web import served
from trainer.data import peers
from trainer.data.order import Order
from trainer.data.settings import DataConfig
from trainer.data.shards import ShardCache
from trainer.errors import InputError
from trainer.runs.state import read_state
from trainer.training.datasets import settle_data_defaults

SHARDS, ROWS, PADDING = 12, 6, 16_000
WINDOW, CACHE = 0.25, 0.7
"""In megabytes. A shard has about 0.1."""


def write_shards(folder, form):
    folder.mkdir()
    rng = random.Random(0)
    for shard in range(SHARDS):
        rows = [
            (f"{shard}-{row}", sources.image_bytes(rng) + rng.randbytes(PADDING), rng.choice(["cat", "dog", "owl"]))
            for row in range(ROWS)
        ]
        if form == "tar":
            files = [
                file for name, image, text in rows for file in ((f"{name}.png", image), (f"{name}.txt", text.encode()))
            ]
            sources.write_tar(folder / f"train-{shard:03d}.tar", *files)
        else:
            table = pa.table(
                {"image": [{"bytes": i, "path": f"{n}.png"} for n, i, _ in rows], "text": [r[2] for r in rows]}
            )
            pq.write_table(table, folder / f"train-{shard:03d}.parquet", row_group_size=3)
    return folder


def stored_bytes(cache):
    return sum(file.stat().st_size for file in cache.glob("shards/*"))


@pytest.mark.parametrize("form", ["tar", wide("parquet")])
def test_remote_shards_give_the_local_losses_and_are_fetched_once_an_epoch(form, quick, tmp_path):
    folder = write_shards(tmp_path / "data", form)
    settings = [setting for setting in quick if not setting.startswith("train.steps")]
    settings += [
        "models.text_encoder.mode=frozen",
        "train.steps=18",
        "train.batch_size=9",
        f"data.shuffle_megabytes={WINDOW}",
    ]
    local = train(*settings, f"data.path={folder}", f"output_dir={tmp_path / 'local'}", ranks=1)
    settings += [f"data.shard_cache_megabytes={CACHE}", f"data.cache_dir={tmp_path / 'cache'}"]
    with served(folder) as (url, sent):
        remote = f"data.path={url}/train-{{000..{SHARDS - 1:03d}}}.{form}"
        train(*settings, f"data.path={folder}", "train.stop_at=3", ranks=1)
        train(*settings, remote, "train.stop_at=8", ranks=1)
        sent.clear()
        run = train(*settings, remote, "data.workers=1", "train.stop_at=16", ranks=3)
        fetched = sum(count for _, count in sent) / max(file.stat().st_size for file in folder.iterdir())
        run = train(*settings, f"data.path={folder}", ranks=1)
    assert run.losses == pytest.approx(local.losses, abs=1e-5)
    assert len(run.losses) == 18
    # In the second epoch. Some were still in the cache, and the loader reads a little way into the third.
    assert SHARDS - CACHE * 10 <= fetched <= SHARDS + 2
    assert 0 < stored_bytes(tmp_path / "cache") <= CACHE * 1e6


def on_own_node(root, rank):
    os.environ |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    (root / f"node {rank}").mkdir(exist_ok=True)
    os.chdir(root / f"node {rank}")


@pytest.mark.parametrize("form", ["tar", "parquet"])
def test_four_nodes_together_download_the_data_once(form, toy, tmp_path):
    """From their first start to the end of an epoch, with a cache each that holds its quarter and no more."""
    folder = write_shards(tmp_path / "data", form)
    total = sum(file.stat().st_size for file in folder.iterdir())
    settings = [*toy, "task._target_=tests.support.own_data.Colours", "data.resolution=8", "train.batch_size=8"]
    settings += ["train.epochs=1", f"data.shuffle_megabytes={WINDOW}", "validation.fraction=0.1"]
    alone = train(*settings, f"data.path={folder}", f"output_dir={tmp_path / 'alone'}", ranks=1)
    with served(folder) as (url, sent):
        settings += [f"data.path={url}/*.{form}", "data.cache_dir=cache", "data.shard_cache_megabytes=0.55"]
        run = train(*settings, "data.workers=1", ranks=4, prepare=functools.partial(on_own_node, tmp_path))
    assert run.losses == pytest.approx(alone.losses, abs=1e-5)
    assert sum(count for _, count in sent) <= 1.1 * total
    assert all(0.2 < stored_bytes(node / "cache") / total < 0.3 for node in tmp_path.glob("node *"))


def test_a_node_whose_peer_does_not_answer_reads_the_store(tmp_path, monkeypatch):
    folder = write_shards(tmp_path / "data", "tar")
    with socket.create_server(("127.0.0.1", 0)) as closed:
        monkeypatch.setattr(peers, "_owners", [None, (*closed.getsockname(), b"key")])
    with served(folder) as (url, _):
        assert epoch_of(read(f"{url}/*.tar")) == epoch_of(read(folder))


def test_a_peer_serves_only_those_that_have_its_key(tmp_path):
    with peers._server(DataConfig(cache_dir="its own")) as (address, port, key):
        with pytest.raises(multiprocessing.AuthenticationError):
            peers._connection((address, port, b"another"), 0, 0)
        connection = peers._connection((address, port, key), 0, 0)
        connection.send((operator.attrgetter("cache_dir"), DataConfig()))
        assert connection.recv() == ("its own", None)


def epoch_of(dataset, number=0):
    order = Order(dataset.groups(), 4, 0)
    batches = itertools.islice(order.batches(number * order.samples_per_epoch), order.steps_per_epoch)
    slots = [slot for batch in batches for slot in batch]
    return [
        (dataset.fetch(slot.index), (example := dataset.example(slot.index)).key, example.caption) for slot in slots
    ]


@pytest.mark.smoke
@pytest.mark.parametrize("form", ["tar", "parquet"])
def test_what_a_start_and_an_epoch_download(form, tmp_path):
    folder = write_shards(tmp_path / "data", form)
    total, local = sum(file.stat().st_size for file in folder.iterdir()), read(folder, shuffle_megabytes=WINDOW)
    options = {"shuffle_megabytes": WINDOW, "shard_cache_megabytes": CACHE, "cache_dir": str(tmp_path / "cache")}
    with served(folder) as (url, sent):

        def share_sent():
            share, sent[:] = sum(count for _, count in sent) / total, []
            return share

        pattern = f"{url}/train-{{000..{SHARDS - 1:03d}}}.{form}"
        read(pattern, **options)
        assert 0.95 < share_sent() <= 1.01
        remote = read(pattern, **options)
        assert (share_sent(), remote.warnings) == (0, [])
        assert remote.fingerprint() == local.fingerprint()
        for number in range(2):
            assert epoch_of(remote, number) == epoch_of(local, number)
            assert 0.3 < share_sent() <= 1.01
            assert stored_bytes(tmp_path / "cache") <= CACHE * 1e6

        cramped = read(pattern, **options | {"shard_cache_megabytes": 0.2, "cache_dir": str(tmp_path / "small")})
        assert "more than data.shard_cache_megabytes=0.2" in cramped.warnings[0]
        tight = options | {"shard_cache_megabytes": 0.3}
        advised = re.search(r"data\.shuffle_megabytes=([\d.]+\d)", read(pattern, **tight).warnings[0])
        assert not read(pattern, **tight | {"shuffle_megabytes": float(advised[1])}).warnings
        assert epoch_of(cramped) == epoch_of(local)
        assert stored_bytes(tmp_path / "small") <= 0.2e6
    with served(folder, has_ranges=False) as (url, _):
        assert epoch_of(read(f"{url}/*.{form}", **options)) == epoch_of(local)


def test_joined_remote_archives_are_downloaded_once_even_if_the_cache_cannot_hold_them(tmp_path):
    parts = sorted(write_shards(tmp_path / "parts", "tar").iterdir())[:3]
    (shard := tmp_path / "joined.tar").write_bytes(b"".join(part.read_bytes() for part in parts))
    with served(tmp_path) as (url, sent):
        remote = read(f"{url}/joined.tar", shard_cache_megabytes=0.01, check="read")
        assert sum(count for _, count in sent) <= shard.stat().st_size
        assert (len(remote), remote.fingerprint()) == (3 * ROWS, read(shard, check="read").fingerprint())


def test_a_parquet_row_is_named_within_its_file(tmp_path):
    folder = write_shards(tmp_path / "data", "parquet")
    rows = pq.read_table(file := folder / "train-007.parquet").to_pylist()
    rows[4]["image"]["bytes"] = b"not an image"
    pq.write_table(pa.Table.from_pylist(rows), file, row_group_size=3)
    with pytest.raises(InputError, match=r"train-007\.parquet, row 5 "):
        read(folder)


@pytest.mark.parametrize("form", ["shards", wide("parquet")])
def test_a_bucket_is_read_as_a_folder_is(form, images, bucket, s3_endpoint, tmp_path):
    sources.FORMS[form](sources.rows_of(images), tmp_path / "data")
    store, wanted = s3.client(s3_endpoint), read(images).fingerprint()
    store.put(str(tmp_path / "data"), f"{bucket}/data", recursive=True)
    patterns = ["data/*.tar", "data/shard-{000..001}.tar"] if form == "shards" else ["data/data/train-*.parquet"]
    assert [read(f"{bucket}/{pattern}").fingerprint() for pattern in ["data", *patterns]] == [wanted] * (
        1 + len(patterns)
    )
    for url, words in [
        (f"{bucket}-typo/data", "bucket does not exist"),
        (f"{bucket}/elsewhere", "elsewhere"),
        (f"{bucket}/data/shard-{{002..003}}.tar", "shard-002.tar does not exist"),
        ("nosuch://bucket/data", "Protocol not known"),
    ]:
        with pytest.raises(InputError, match=words):
            read(url)


def test_a_shard_that_changes_is_never_mixed_with_its_index(bucket, s3_endpoint, tmp_path):
    store, url = s3.client(s3_endpoint), f"{bucket}/a.tar"

    def upload(text):
        file = sources.write_tar(
            tmp_path / "a.tar", ("a.png", sources.image_bytes(random.Random(text))), ("a.txt", text)
        )
        store.put(str(file), url)

    upload(b"cat")
    cached = read(url, check="read")
    by_range = read(url, check="read", shard_cache_megabytes=0.001, cache_dir=str(tmp_path / "small"))
    before = cached.example(0).key
    upload(b"dog")
    assert cached.example(0).key == before
    with pytest.raises(InputError, match="has changed since the run started"):
        by_range.example(0)
    example = read(url, check="read").example(0)
    assert (example.caption, example.key == before) == ("dog", False)


def slowly(content):
    for half in (content[:500], content[500:]):
        time.sleep(0.002)
        yield half


def use_cache(cache, seed, log):
    rng = random.Random(seed)
    while True:
        content = random.Random(key := str(rng.randrange(12))).randbytes(1000)
        with cache.fetch(key, 1000, slowly(content)) as entry:
            if entry.read() != content:
                sys.exit(1)
        with log.open("a") as lines:
            print(file=lines)


def test_processes_share_the_cache_and_may_be_killed(tmp_path):
    cache, log, context = ShardCache(tmp_path / "shards", 3500), tmp_path / "log", multiprocessing.get_context("fork")
    for round_ in range(5):
        log.write_text("")
        users = [context.Process(target=use_cache, args=(cache, 4 * round_ + at, log)) for at in range(4)]
        for user in users:
            user.start()
        while log.stat().st_size < 40 and all(user.is_alive() for user in users):
            time.sleep(0.01)
        for user in users:
            os.kill(user.pid, signal.SIGKILL)
            user.join()
        assert [user.exitcode for user in users] == [-signal.SIGKILL] * 4
        assert stored_bytes(tmp_path) <= 3500
    cache.fetch("last", 1000, [bytes(1000)]).close()
    assert not list(cache.folder.glob("*.partial"))


def test_a_run_that_was_saved_before_blocks_keeps_its_order_and_fingerprint(tmp_path):
    folder = write_shards(tmp_path / "data", "tar")
    config, saved = DataConfig(), read_state(FIXTURES / "format-1" / "run" / "checkpoints" / "step-00000003")
    settle_data_defaults(config, saved.identity.config.data, has_image_processor=False)
    resumed = read(folder, shuffle_megabytes=WINDOW, check=config.check, shuffle=config.shuffle, version=config.version)
    small, new = read(folder, version=1), read(folder, shuffle_megabytes=WINDOW)
    assert (resumed.fingerprint(), epoch_of(resumed)) == (small.fingerprint(), epoch_of(small))
    assert epoch_of(new) != epoch_of(small)
