"""`sharded.loader` gives the ranks, together, the batches of the DataLoader alone."""

import itertools
import random

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

import trainer
from tests.support.ranks import run_function

EPOCHS = 3


class Stream(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(torch.randperm(self.count).tolist())


class Buckets:
    """It has a generator of its own, and shuffles as soon as it is iterated."""

    def __init__(self, count):
        self.batches, self.random = [list(range(at, min(at + 3, count))) for at in range(0, count, 3)], random.Random(1)

    def __iter__(self):
        return iter(self.random.sample(self.batches, len(self.batches)))


def loaders():
    """Seeded, so every process makes the same."""
    choices = random.Random(0)
    for workers in (0, 1):
        count, size = choices.randint(5, 14), choices.randint(1, 5)
        data, options = list(range(count)), {"batch_size": size, "drop_last": choices.random() < 0.3}
        yield DataLoader(data, shuffle=True, num_workers=workers, persistent_workers=bool(workers), **options)
        yield DataLoader(data, shuffle=True, generator=torch.Generator().manual_seed(count), **options)
        yield DataLoader(data, sampler=WeightedRandomSampler(range(1, count + 1), count), **options)
        yield DataLoader(data, batch_sampler=Buckets(count))
        yield DataLoader(Stream(count), **options)


def plain_batches():
    for number, loader in enumerate(loaders()):
        torch.manual_seed(number)
        yield [batch.tolist() for _ in range(EPOCHS) for batch in loader]


def batches_of_all_ranks(folder, stops):
    sharded, found = trainer.shard({"model": nn.Linear(1, 1)}), []
    for number, (source, stop) in enumerate(zip(loaders(), stops, strict=True)):
        loader = sharded.loader(source)
        torch.manual_seed(number)
        sharded.load(folder / str(number), loader=loader)
        batches = (sharded.gather(batch).tolist() for _ in range(loader.epoch, EPOCHS) for batch in loader)
        found.append(list(itertools.islice(batches, stop)))
        sharded.save(folder / str(number), loader=loader)
    return found


@pytest.mark.parametrize(("before", "after"), [(None, 3), (2, None)])
def test_the_order_is_that_of_one_process_wherever_a_run_stops(before, after, tmp_path):
    expected = list(plain_batches())
    stops = [random.Random(number + (before or 0)).randint(1, len(each)) for number, each in enumerate(expected)]
    first = run_function(batches_of_all_ranks, before, tmp_path, stops).results[0]
    second = run_function(batches_of_all_ranks, after, tmp_path, [None] * len(stops)).results[0]
    assert [start + rest for start, rest in zip(first, second, strict=True)] == expected


class Noting:
    def __init__(self):
        self.loaded = []

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.loaded.append(index)
        return torch.randn(())


def own_rows_and_draws():
    torch.manual_seed(0)
    model, dataset = nn.Linear(1, 1), Noting()
    sharded, draws = trainer.shard({"model": model}), []
    for batch in sharded.loader(DataLoader(dataset, batch_size=4)):
        noise = torch.randn_like(batch)
        sharded.backward(model((batch + noise)[:, None]).mean())
        draws += [*batch.tolist(), *noise.tolist()]
    return dataset.loaded, draws, torch.rand(()).item()


def test_a_rank_loads_its_own_rows_and_draws_its_own_noise():
    run = run_function(own_rows_and_draws, 2)
    (rows, draws, after), (other_rows, other_draws, other_after) = run.results
    assert (rows, other_rows) == ([0, 1, 4, 5], [2, 3, 6, 7])
    assert len({*draws, *other_draws}) == 16
    assert after == other_after
    assert run.output.count("Those numbers depend on the number of ranks") == 1
