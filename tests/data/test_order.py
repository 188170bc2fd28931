"""Seeded property tests of the sample stream."""

import itertools
import random
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest

from trainer.data.order import Blocks, Group, Order
from trainer.distributed.parallel_dims import rank_share
from trainer.seeding import derive_seed

pytestmark = pytest.mark.smoke  # the whole file takes a second or two


def random_order(rng, by_blocks=False):
    groups, first, blocks = [], 0, Blocks(np.array([1, 5, 2, 2]), 3)
    for _ in range(rng.randint(1, 4)):
        size = rng.randint(1, 12)
        groups.append(Group(np.arange(first, first + size), size + rng.choice([0, 0, 1, 17]), rng.randint(0, 2)))
        if by_blocks and rng.random() < 0.8:
            groups[-1] = replace(groups[-1], blocks=blocks, block_of=groups[-1].indices % 4)
        first += size
    return groups, Order(groups, rng.randint(1, 9), rng.randrange(1000))


@pytest.mark.parametrize("seed", range(40))
def test_an_epoch_starves_nothing_and_any_position_resumes(seed):
    groups, order = random_order(random.Random(seed), by_blocks=seed % 2)
    steps = order.steps_per_epoch
    batches = list(itertools.islice(order.batches(), 3 * steps))
    assert [slot.position for batch in batches for slot in batch] == list(range(3 * sum(g.count for g in groups)))
    bucket_of = {index: group.bucket for group in groups for index in group.indices}
    assert all(len({bucket_of[slot.index] for slot in batch}) == 1 for batch in batches)
    for epoch in range(3):
        seen = Counter(slot.index for batch in batches[epoch * steps :][:steps] for slot in batch)
        for group in groups:
            counts = [seen[index] for index in group.indices]
            assert sum(counts) == group.count
            assert max(counts) - 1 <= min(counts) >= 1
    for at, batch in enumerate(batches):
        assert list(itertools.islice(order.batches(batch[0].position), len(batches) - at)) == batches[at:]


def released_epoch(groups, size, seed, epoch):
    """The order that saved runs have, batch by batch."""
    state, buckets = np.random.RandomState(derive_seed(seed, "epoch", epoch) % 2**32), defaultdict(list)
    for group in groups:
        indices = state.permutation(group.indices) if group.count > len(group.indices) else group.indices
        buckets[group.bucket] += np.resize(indices, group.count).tolist()
    shuffled = [state.permutation(indices).tolist() for indices in buckets.values()]
    batches = [indices[at : at + size] for indices in shuffled for at in range(0, len(indices), size)]
    return batches if len(buckets) == 1 else [batches[at] for at in state.permutation(len(batches))]


def test_without_blocks_the_order_is_the_released_one():
    for seed in range(60):
        groups, _ = random_order(random.Random(seed))
        wanted = [batch for epoch in range(2) for batch in released_epoch(groups, 4, seed, epoch)]
        batches = itertools.islice(Order(groups, 4, seed).batches(), len(wanted))
        assert [[slot.index for slot in batch] for batch in batches] == wanted


def test_blocks_are_mixed_and_yet_only_a_window_of_them_is_open():
    """40 blocks of 100 samples, with a window of 5. One sample in 50 is of a second bucket."""
    blocks, samples = Blocks(np.full(40, 100), 500), np.arange(4000)
    parts = samples[samples % 50 > 0], samples[::50]
    order = Order([Group(part, len(part), at, blocks, part // 100) for at, part in enumerate(parts)], 16, 0)
    steps, batches = defaultdict(list), list(itertools.islice(order.batches(), order.steps_per_epoch))
    for step, batch in enumerate(batches):
        for slot in batch:
            steps[slot.index // 100] += [step] * (not slot.is_straggler)
    open_at_once = [sum(own[0] <= step <= own[-1] for own in steps.values()) for step in range(len(batches))]
    assert 5 <= max(open_at_once) <= 8
    assert np.median([len({slot.index // 100 for slot in batch}) for batch in batches]) >= 4
    assert {slot.index % 50 for batch in batches for slot in batch if slot.is_straggler} == {0}


def test_epochs_and_seeds_shuffle_differently():
    def epochs(seed):
        batches = Order([Group(np.arange(20), 20)], 20, seed).batches()
        return [tuple(slot.index for slot in batch) for batch in itertools.islice(batches, 2)]

    assert len({*epochs(0), *epochs(1)}) == 4


def test_ranks_share_any_batch_evenly_and_only_a_rank_with_no_row_pads():
    for count, rows, ranks in itertools.product(range(1, 14), range(1, 5), range(1, 6)):
        shares = [rank_share(range(count), rows, rank, ranks) for rank in range(ranks)]
        in_order = []
        for micro_step in zip(*shares, strict=True):
            real = [[item for item, is_real in micro if is_real] for micro in micro_step]
            assert [len(micro) for micro in micro_step] == [max(len(items), 1) for items in real]
            assert max(map(len, real)) <= min(rows, min(map(len, real)) + 1)
            in_order += itertools.chain(*real)
        assert in_order == list(range(count))


def test_ranks_share_any_batch_in_one_shape_for_xla():
    for count, rows, ranks in itertools.product(range(1, 14), range(1, 5), range(1, 6)):
        shares = [rank_share(range(count), rows, rank, ranks, fixed_shape=True) for rank in range(ranks)]
        assert len({len(share) for share in shares}) == 1
        assert {len(micro) for share in shares for micro in share} == {rows}
        real = [item for share in shares for micro in share for item, is_real in micro if is_real]
        assert sorted(real) == list(range(count))
