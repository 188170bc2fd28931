"""The bound on cached latents and embeddings."""

import os

import torch

from tests.support.ranks import train
from trainer.data.cache import Cache, evict
from trainer.data.settings import DataConfig


def test_only_entries_that_no_run_is_using_give_way_the_least_recently_used_first(tmp_path):
    def run_on(keys):
        cache = Cache(tmp_path / "encoded" / "vae-1")
        for key in keys:
            cache.lease([key])
            cache.write(key, {"latents": torch.zeros(250)}) if key not in cache else None
        return cache

    def kept_under(entries):
        evict(DataConfig(cache_dir=str(tmp_path), cache_megabytes=entries * size / 1e6))
        return "".join(key for key in "abcdef" if key in running)

    running = run_on("ab")
    run_on("cdef")
    files = sorted(tmp_path.glob("encoded/*/*/*"))
    size = files[0].stat().st_size + 1
    (notes := files[0].with_name("notes.txt")).write_text("the user's")
    for age, key in enumerate("abcdef"):
        os.utime(running._file(key), (age, age))
    run_on("c")
    assert [kept_under(entries) for entries in (6, 4, 3, 1)] == ["abcdef", "abcf", "abc", "ab"]
    running = Cache(running.folder)
    assert (kept_under(1), notes.exists(), len(list(tmp_path.glob("leases/*")))) == ("b", True, 1)


def test_a_run_makes_room_and_says_if_it_alone_is_too_large(quick, tmp_path):
    settings = *quick, "data.cache=true", f"data.cache_dir={tmp_path / 'cache'}", "train.stop_at=1"
    train(*settings, ranks=1)
    first = set(tmp_path.glob("cache/encoded/*/*/*"))
    run = train(*settings, "data.resolution=16", "data.cache_megabytes=0.001", f"output_dir={tmp_path / 'other'}")
    second = set(tmp_path.glob("cache/encoded/*/*/*"))
    assert (len(first), len(second), first & second) == (13, 13, set())
    assert "more than data.cache_megabytes=0.001" in run.output
