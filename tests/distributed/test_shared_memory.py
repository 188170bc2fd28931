"""The exchange between CPU ranks against plain sums, and runs that must do without it."""

import os
import random

import pytest
import torch
import torch.distributed as dist

from tests.support.compare import assert_follows, assert_metrics
from tests.support.faults import BeforeStep
from tests.support.marks import wide
from tests.support.ranks import CONTEXT, train
from tests.support.toys import assert_exported, fit, start
from trainer.distributed import shared_memory

SHARED = "backend.shared_memory=true"


def open_on(rank, size, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store")), rank=rank, world_size=size)
    shared_memory._FOLDER, shared_memory._SLOT_BYTES = str(folder), 96  # most tensors then take several turns
    return shared_memory.open_exchange(dist.group.WORLD)


def exchange_at_random(rank, size, folder):
    exchange, rng = open_on(rank, size, folder), random.Random(0)
    torch.manual_seed(0)
    for _ in range(100):
        # Small whole numbers, whose sums are exact in any order.
        values = torch.randint(-9, 9, (size, rng.randint(1, 150))).to(rng.choice([torch.float32, torch.bfloat16]))
        parts = values[rank].clone().tensor_split(size)
        exchange.gather(parts)
        assert all(torch.equal(part, values[at].tensor_split(size)[at]) for at, part in enumerate(parts))
        exchange.reduce(values[rank].tensor_split(size), total := torch.empty_like(parts[rank]), average=False)
        assert torch.equal(total, values.sum(0).tensor_split(size)[rank])
        exchange.average(mean := values[rank].clone())
        assert torch.equal(mean, values.sum(0) / size)


def outlive_the_last_rank(rank, size, folder):
    exchange = open_on(rank, size, folder)
    if rank < size - 1:
        with pytest.raises(RuntimeError, match="closed by peer"):
            exchange.average(torch.ones(5))


@pytest.mark.parametrize(
    ("work", "size"), [(exchange_at_random, 2), (exchange_at_random, 5), (outlive_the_last_rank, 3)]
)
def test_exchange(work, size, tmp_path):
    ranks = [CONTEXT.Process(target=work, args=(rank, size, tmp_path), daemon=True) for rank in range(size)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(90)
    assert [process.exitcode for process in ranks] == [0] * size
    assert not list(tmp_path.glob("trainer-*"))


@pytest.mark.smoke
def test_ranks_that_use_different_parameters_are_stopped(toy):
    run = train(*toy, SHARED, "+task.kind=branches", "fsdp.wrap_policy=whole", status=1)
    assert "use the same parameters" in run.output
    assert run.metrics == []


def check_exchanges(stepper):
    assert all(exchange.barriers for exchange in stepper._engine.world.dims._exchanges.values())
    assert len(stepper._engine.world.dims._exchanges) == 2


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (3, ["models.unet.strategy=full", "fsdp.small_params=0"]),
        (2, ["models.unet.strategy=grad_op", "train.micro_batch_size=2"]),
        wide(4, ["models.unet.strategy=hybrid", "fsdp.group_size=2", "train.micro_batch_size=1"]),
    ],
)
def test_matches_plain_pytorch(ranks, layout, settings, expected):
    layout = SHARED, *layout, "models.text_encoder.strategy=replicate"
    assert_follows(train(*settings, *layout, ranks=ranks, prepare=BeforeStep(2, None, check_exchanges)), expected())


def without_room(rank):
    shared_memory._FOLDER = "/dev/null/nowhere"
    del shared_memory.Exchange


def test_gloo_takes_over_and_reads_the_same_checkpoints(toy):
    """Without the exchange, FSDP's collectives are the ones that it uses on a GPU."""
    settings = *toy, SHARED, "models.last.strategy=replicate", "train.micro_batch_size=1"
    train(*settings, "train.stop_at=2")
    train(*settings, "train.stop_at=4", prepare=without_room)
    run = train(*settings, "fsdp.reduce_once=false")
    assert_metrics(run, fit(models := start()))
    assert_exported(run, models)
