"""The search for a layout, on made-up jobs whose every layout can be tried."""

import itertools
import math
import random
from types import SimpleNamespace

from trainer.config.checks import MICRO_BATCH
from trainer.planning.search import Search, last_that_fits, micro_batch_sizes, resident_key

BLOCKS = 12
PLANS = {
    "net": SimpleNamespace(
        parameters=1, mode="lora", trained=True, base_holder=None, ema_of=None, streamed=(), blocks=[0] * BLOCKS
    )
}
FREE = [MICRO_BATCH, "models.net.strategy", "models.net.activation_checkpointing"]


def test_sizes_are_the_smallest_for_their_number_of_micro_steps():
    for share in range(1, 70):
        sizes = micro_batch_sizes(share)
        for most in range(1, share + 1):
            chosen = max(size for size in sizes if size <= most)
            assert math.ceil(share / chosen) == math.ceil(share / most)
            assert chosen == 1 or math.ceil(share / (chosen - 1)) > math.ceil(share / chosen)


def test_the_last_value_that_fits_is_found_on_any_rising_curve():
    rng = random.Random(0)
    for _ in range(300):
        values = sorted(rng.sample(range(100), rng.randint(1, 40)), reverse=rng.random() < 0.5)
        peaks = dict(zip(values, itertools.accumulate(rng.choice([0, 1, 1, 50]) for _ in values), strict=True))
        room = rng.uniform(-1, max(peaks.values()) + 5)
        fitting = [value for value in values if peaks[value] <= room]
        assert last_that_fits(values, peaks.__getitem__, room) == (fitting[-1] if fitting else None)
        assert last_that_fits(values, peaks.__getitem__, room, slack=2) in (fitting[-3:] or [None])


def job(share, host_seconds):
    """A block keeps 1 for each row, or 0.1 if it is recomputed, which costs a third more."""

    def estimate(layout):
        is_on, rows = layout.get("models.net.activation_checkpointing"), layout[MICRO_BATCH]
        recomputed = layout.get("models.net.recomputed_blocks", BLOCKS) if is_on else 0
        is_whole = layout["models.net.strategy"] == "replicate"
        plain = share, host_seconds * math.ceil(share / rows)
        busy = [seconds * (1 + recomputed / BLOCKS / 3) + (not is_whole) for seconds in plain]
        peak = (20 if is_whole else 5) + rows * (BLOCKS - 0.9 * recomputed)
        return SimpleNamespace(peak=peak, phases={"training": peak}, busy=busy)

    return estimate


def test_it_comes_near_the_fastest_layout_that_fits_with_few_traces():
    rng, ratios = random.Random(0), []
    for _ in range(300):
        share, room, tried = rng.randint(1, 32), rng.uniform(4, 150), set()
        estimate = job(share, host_seconds=rng.choice([0.1, 2, 8]))

        def counted(layout, estimate=estimate, tried=tried):
            tried.add(str(layout))
            return estimate(layout)

        layout = Search(PLANS, FREE, share, room, counted).fastest()
        keys = *FREE, "models.net.recomputed_blocks"
        every = itertools.product(range(1, share + 1), ["replicate", "full"], [True], range(BLOCKS + 1))
        fitting = [each for values in every if (each := estimate(dict(zip(keys, values, strict=True)))).peak <= room]
        assert bool(layout) == bool(fitting)
        if layout:
            assert estimate(layout).peak <= room
            ratios.append(max(estimate(layout).busy) / min(max(each.busy) for each in fitting))
        assert len(tried) <= 30
    assert max(ratios) < 1.25
    assert sum(ratios) / len(ratios) < 1.02


def test_a_small_micro_batch_is_preferred_to_recomputing_unless_the_host_is_the_limit():
    assert Search(PLANS, FREE, 8, 33, job(8, 0.1)).fastest() == {MICRO_BATCH: 1, "models.net.strategy": "replicate"}
    assert Search(PLANS, FREE, 8, 33, job(8, 8)).fastest()[MICRO_BATCH] == 8


def streamed_job(names, upload_seconds):
    """A block's weights take 1, and each row 2. Only one of the models computes in a step."""

    def estimate(layout):
        rows, is_on = layout[MICRO_BATCH], {name: layout.get(f"models.{name}.offload") for name in names}
        resident = {name: layout.get(resident_key(name), 0) if is_on[name] else BLOCKS for name in names}
        streamed = {name: [1] * (BLOCKS - resident[name]) for name in names if is_on[name]}
        peak = sum(resident.values()) + 2 * bool(streamed) + 2 * rows
        busy = [8, upload_seconds * (BLOCKS - min(resident.values())) * 8 / rows]
        return SimpleNamespace(peak=peak, peak_with_all_models=peak, streamed=streamed, busy=busy)

    plans = dict.fromkeys(names, PLANS["net"])
    free = [MICRO_BATCH, *(f"models.{name}.{key}" for name in names for key in ("offload", "resident_blocks"))]
    return lambda room: Search(plans, free, 8, room, estimate).fastest()


def test_as_many_blocks_stay_as_fit_unless_a_larger_micro_batch_hides_the_copies():
    hidden, slow = streamed_job(["net"], 0.01), streamed_job(["net"], 1)
    assert hidden(14) == {MICRO_BATCH: 1}
    assert hidden(11) == {MICRO_BATCH: 1, "models.net.offload": True, "models.net.resident_blocks": 7}
    assert slow(7) == {MICRO_BATCH: 2, "models.net.offload": True, "models.net.resident_blocks": 1}
    assert hidden(3) is None


def test_two_experts_share_the_room():
    layout = streamed_job(["high", "low"], 0.01)(20)
    assert [layout[resident_key(name)] for name in ("high", "low")] == [8, 8]
