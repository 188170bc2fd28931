"""A plan for a GPU follows CUDA's autocast, whose lists are in torch's documentation of `torch.amp`."""

import torch
from torch.nn import functional

from tests.planning.test_planning import planned
from trainer.planning.stand_ins import autocast_as_on_a_gpu
from trainer.sharding.precision import keep_norm_weights_in_fp32

HALF, FULL = torch.bfloat16, torch.float32


def result_dtypes():
    full = torch.ones(1, 1, 4, 4, requires_grad=True)
    half = full.to(HALF)
    with torch.autocast("cpu", HALF):
        results = {
            "layer_norm": functional.layer_norm(half, [4]),
            "softmax": half.softmax(-1),
            "norm": half.norm(),
            "pow": half**2,
            "matmul": full @ full,
            "attention": functional.scaled_dot_product_attention(full, full, full),
            "reflection": functional.pad(half, [1] * 4, "reflect"),
        }
    assert all(result.requires_grad for result in results.values())
    return {name: result.dtype for name, result in results.items()}


def test_cudas_rules_replace_the_cpus_and_are_taken_back():
    keep_norm_weights_in_fp32()  # our own rules, which a run has registered by then
    on_cpu = result_dtypes()
    with autocast_as_on_a_gpu():
        on_gpu = result_dtypes()
    widened = dict.fromkeys(["layer_norm", "softmax", "norm", "pow"], FULL)
    assert on_gpu == widened | dict.fromkeys(["matmul", "attention", "reflection"], HALF)
    assert on_cpu == dict.fromkeys(on_gpu, HALF) | {"reflection": FULL}
    assert result_dtypes() == on_cpu


def test_clip_keeps_larger_activations_on_a_gpu(capsys):
    """The GPU's plan comes first, and must leave nothing behind."""
    job = "+experiment=clip", "devices=1", "precision=bf16", "train.batch_size=256", "train.micro_batch_size=256"
    on_gpu, on_cpu = (planned(capsys, *job, "sample.every=0", f"backend={name}") for name in ("cuda", "cpu"))
    assert on_gpu["device"]["activations"] > 1.1 * on_cpu["device"]["activations"]
    assert on_gpu["device"]["weights"] == on_cpu["device"]["weights"]
