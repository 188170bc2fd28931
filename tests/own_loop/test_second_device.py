"""A user's loop on the device that has CUDA's rules and the CPU's arithmetic."""

import functools
import os

import pytest
import torch

import trainer
from tests.distributed.test_second_device import pytestmark, runtime  # noqa: F401
from tests.own_loop.scripts import Plain, assert_same, gan, joined, regression
from tests.support.ranks import run_function
from tests.support.second_device import install


def on_device(library, script, *arguments, **options):
    install(library, int(os.environ.get("WORLD_SIZE", 1)))
    type(torch.accelerator.current_stream()).is_capturing = lambda stream: False  # a stock `step` asks
    devices = []

    def start(models):
        sharded = trainer.shard(models, **options)
        devices.append(sharded.device.type)
        return sharded

    result = script(start, *arguments)
    assert devices == ["cuda"]
    return result


def run(ranks, *arguments, **options):
    return run_function(functools.partial(on_device, **options), ranks, *arguments).results[0]


def test_a_run_with_offload_resumes_on_one_device(runtime, tmp_path):  # noqa: F811
    options = {"offload": {"frozen": True, "encoder": True}, "asynchronous_checkpoints": True}
    first = run(2, runtime, regression, tmp_path, 5, **options)
    assert_same(joined(first, run(None, runtime, regression, tmp_path)), regression(Plain))


@pytest.mark.parametrize(("precision", "strategy"), [("fp32", "full"), ("fp16", "replicate")])
def test_a_gan(precision, strategy, runtime):  # noqa: F811
    found = run(2, runtime, gan, None, 1, precision=precision, strategy=strategy)
    torch.testing.assert_close(found["losses"][0], gan(Plain, steps=1)["losses"][0], rtol=2e-3, atol=0)
    if precision == "fp32":
        assert_same(found, gan(Plain, steps=1))


def test_a_foreach_optimizer_over_a_sharded_and_a_plain_model(runtime):  # noqa: F811
    strategy = {"head": "replicate", "ema": "replicate"}
    found = run(2, runtime, regression, None, 3, torch.optim.NAdam, strategy=strategy)
    assert_same(found, regression(Plain, None, 3, torch.optim.NAdam))
