"""A task's own data: any values in a batch, an order of its own, and streams."""

import functools
import itertools
import pickle
import random
from collections import Counter

import numpy as np
import pytest
import torch

from tests.support.own_data import POINTS, STREAMS, Plain, Stateful
from tests.support.ranks import train
from trainer.data.order import Group, Order, weighted
from trainer.data.streams import Stream, StreamOrder, opened_anew
from trainer.errors import InputError

OWN = "task._target_=tests.support.own_data.Own"


def firsts(run):
    return [row["metric/first"] for row in run.metrics]


def means(batches):
    return pytest.approx([float(POINTS[list(batch), 0].mean()) for batch in batches], abs=1e-6)


def cut(order):
    return [order[at : at + 4] for at in range(0, len(order), 4)]


def test_python_values_reach_the_loss_in_the_order_of_the_data(toy):
    run = train(*toy, OWN, "data.shuffle=none", "data.workers=1", "train.micro_batch_size=1")
    assert firsts(run) == means(cut(range(11)) * 2)


def test_rows_are_drawn_by_their_weights_on_any_layout(toy, tmp_path):
    settings = *toy, OWN, "+task.kind=weighted", "train.batch_size=1", "train.steps=22"
    run = train(*settings, ranks=1)
    drawn = Counter(int((POINTS[:, 0] - first).abs().argmin()) for first in firsts(run))
    assert (set(drawn), drawn[1] > drawn[10]) == ({1, 10}, True)
    train(*settings, f"output_dir={tmp_path / 'other'}", "train.stop_at=5")
    assert firsts(train(*settings, f"output_dir={tmp_path / 'other'}", ranks=1)) == pytest.approx(firsts(run))
    assert "neither a stream nor data.shuffle=none" in train(*settings, "data.shuffle=none", ranks=1, status=2).output


@pytest.mark.parametrize("seed", range(10))
def test_weights_and_no_shuffle_hold_across_buckets(seed):
    rng = np.random.default_rng(seed)
    buckets, weights = rng.integers(0, 3, 30), rng.integers(0, 4, 30).astype(float)
    groups = [Group(own := np.flatnonzero(buckets == at), len(own), at) for at in np.unique(buckets)]
    in_order = Order(groups, 4, None)
    batches = [
        [slot.index for slot in batch] for batch in itertools.islice(in_order.batches(), in_order.steps_per_epoch)
    ]
    assert batches == sorted((each for group in groups for each in cut(group.indices.tolist())), key=max)
    order = Order(weighted(groups, weights), 4, seed)
    batches = list(itertools.islice(order.batches(), 200 * order.steps_per_epoch))
    assert all(len({buckets[slot.index] for slot in batch}) == 1 for batch in batches)
    counts = np.bincount([slot.index for batch in batches for slot in batch], minlength=30)
    assert (counts.sum(), counts[weights == 0].sum()) == (200 * 30, 0)
    np.testing.assert_allclose(counts / counts.sum(), weights / weights.sum(), atol=0.015)


def order_of(make, batch_size=4, accepts_changes=False):
    return StreamOrder(Stream(make()), make, batch_size, 0, accepts_changes)


def items(batches):
    return [[(slot.position, slot.item) for slot in batch] for batch in batches]


@pytest.mark.parametrize("kind", ["plain", "stateful", "inexact", "hub", "generator"])
@pytest.mark.parametrize("batch_size", [4, 11])
def test_a_stream_goes_on_exactly_from_after_any_batch(kind, batch_size):
    order = order_of(STREAMS[kind], batch_size)
    batches = list(itertools.islice(order.batches(), 9))
    assert [len(batch) for batch in batches[:3]] == ([4, 4, 3] if batch_size == 4 else [11] * 3)
    for done, batch in enumerate(batches[:7], 1):
        random.seed(done)
        resumed = order.batches(batch[-1].position + 1, batch[-1].bookmark)
        assert items(itertools.islice(resumed, 2)) == items(batches[done : done + 2])


def test_an_exact_state_spares_reading_again_and_another_stream_is_refused(tmp_path):
    order = order_of(functools.partial(Stateful, log := tmp_path / "read"), 2)
    bookmark = list(itertools.islice(order.batches(), 9))[-1][-1].bookmark
    log.unlink()
    next(order.batches(17, bookmark))
    read = list(map(int, log.read_text().split()))
    assert read[:5] == random.Random(1).sample(range(11), 11)[6:]  # from the place after six items of its second epoch
    with pytest.raises(InputError, match=r"does not go on as it did.*checkpoint\.allow_changes"):
        next(order_of(STREAMS["generator"]).batches(17, bookmark | {"state": None}))
    assert next(order_of(STREAMS["generator"], accepts_changes=True).batches(17, bookmark | {"state": None}))


def test_a_stream_that_the_task_keeps_is_still_read_from_its_start():
    kept, once = Stateful(), iter(POINTS)
    found = order_of(functools.partial(opened_anew, lambda: kept))
    assert items([next(found.batches())]) == items([next(order_of(Stateful).batches())])
    with pytest.raises(InputError, match="must make a new stream"):
        opened_anew(lambda generator=(point for point in once): generator)


def test_a_stream_passes_over_what_is_held_out():
    stream = Stream(Plain())
    held_out = stream.hold_out(Plain, 0.25, 256)
    stream.held_out_keys = frozenset(held_out.content_keys().tolist())
    trained = [
        pickle.loads(s.item) for b in itertools.islice(StreamOrder(stream, Plain, 9, 0, False).batches(), 3) for s in b
    ]
    seen = Counter(tuple(point.tolist()) for point in [*trained, *map(held_out.example, range(len(held_out)))])
    assert sorted(seen.values()) == [1] * 2 + [3] * 9
    with pytest.raises(InputError, match="change with random numbers"):
        Stream(STREAMS["generator"]()).hold_out(STREAMS["generator"], 0.25, 256)


class Numbered(Plain):
    def __iter__(self):
        return enumerate(super().__iter__())


def test_a_stream_whose_items_change_with_the_epoch_cannot_hold_any_out():
    """A short one is refused at once, and a long one when an epoch has not met them."""
    with pytest.raises(InputError, match="or with the epoch"):
        Stream(Numbered()).hold_out(Numbered, 0.25, 256)
    stream = Stream(Numbered())
    stream.held_out_keys = frozenset(stream.hold_out(Numbered, 0.25, 2).content_keys().tolist())
    with pytest.raises(InputError, match="or with the epoch"):
        next(StreamOrder(stream, Numbered, 4, 0, False).batches())


def test_a_stream_trains_in_its_own_order_on_any_layout_and_across_a_resume(toy, tmp_path):
    settings = *toy, OWN, "+task.kind=stateful"
    alone = train(*settings, f"output_dir={tmp_path / 'alone'}", ranks=1)
    assert firsts(alone) == means(batch for at in (0, 1) for batch in cut(random.Random(at).sample(range(11), 11)))
    train(*settings, "train.stop_at=4", "data.workers=2", "train.micro_batch_size=1")
    resumed = train(*settings, ranks=3)
    assert resumed.losses == pytest.approx(alone.losses, abs=1e-5)
    torch.testing.assert_close(resumed.weights, alone.weights, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["+task.kind=by rank"], "must not divide itself among the ranks"),
        (["+task.kind=plain", "train.epochs=1"], "train.epochs needs a data set with a length"),
        (["+task.kind=empty"], "data set is empty"),
    ],
)
def test_a_stream_that_cannot_be_trained_on_is_refused(settings, words, toy):
    assert words in train(*toy, OWN, *settings, status=2).output
