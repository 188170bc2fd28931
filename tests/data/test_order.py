"""Seeded property tests of the sample stream."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest

from trainer.data.order import Group, Order, rank_share

pytestmark = pytest.mark.smoke  # the whole file takes a second or two


def random_order(rng):
    groups, first = [], 0
    for _ in range(rng.randint(1, 4)):
        size = rng.randint(1, 12)
        groups.append(Group(np.arange(first, first + size), size + rng.choice([0, 0, 1, 17]), rng.randint(0, 2)))
        first += size
    return groups, Order(groups, rng.randint(1, 9), rng.randrange(1000))


@pytest.mark.parametrize("seed", range(40))
def test_an_epoch_starves_nothing_and_any_position_resumes(seed):
    groups, order = random_order(random.Random(seed))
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


def test_epochs_and_seeds_shuffle_differently():
    def epochs(seed):
        batches = Order([Group(np.arange(20), 20)], 20, seed).batches()
        return [tuple(slot.index for slot in batch) for batch in itertools.islice(batches, 2)]

    assert len({*epochs(0), *epochs(1)}) == 4


def test_ranks_share_any_batch_with_equal_work():
    for count, rows, ranks in itertools.product(range(1, 14), range(1, 5), range(1, 6)):
        shares = [rank_share(range(count), rows, rank, ranks) for rank in range(ranks)]
        assert len({len(share) for share in shares}) == 1
        assert {len(micro) for share in shares for micro in share} == {rows}
        real = [item for share in shares for micro in share for item, is_real in micro if is_real]
        assert sorted(real) == list(range(count))
