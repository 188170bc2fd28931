"""Layout never changes the result: sharded runs against a plain-PyTorch loop."""

import itertools

import pytest
import torch

from tests.support import reference, tiny
from tests.support.compare import assert_follows, assert_identical, assert_same_updates, weights_of
from tests.support.marks import wide
from tests.support.ranks import exported_weights, train

MODELS = ("unet", "text_encoder", "vae")


def every_model(*settings):
    return [f"models.{name}.{setting}" for name in MODELS for setting in settings]


BY_SIZE = every_model("wrap.policy=size", "wrap.min_params=1500")
WHOLE = every_model("wrap.policy=whole")
MIXED = [
    *("models.unet.strategy=grad_op", "models.unet.wrap.policy=size", "models.unet.wrap.min_params=3000"),
    *("models.text_encoder.strategy=replicate", "models.vae.wrap.policy=whole"),
]
ACCUMULATE = ["train.micro_batch_size=1"]
LAYOUTS = {
    "1 rank": (1, 6, []),
    "1 rank, accumulation, batch 5": (1, 5, ["train.micro_batch_size=2", *WHOLE]),
    "layer, full": (2, 6, []),
    "layer, grad_op, batch 5": (2, 5, every_model("strategy=grad_op")),
    "layer, replicate, accumulation": (2, 6, ["train.micro_batch_size=2", *every_model("strategy=replicate")]),
    "size, full, 3 ranks, batch 5": (3, 5, BY_SIZE),
    "size, grad_op, accumulation": (2, 6, [*BY_SIZE, "train.micro_batch_size=2", *every_model("strategy=grad_op")]),
    "size, replicate, 3 ranks": (3, 6, [*BY_SIZE, *every_model("strategy=replicate")]),
    "whole, full, accumulation, batch 5": (2, 5, [*WHOLE, *ACCUMULATE]),
    "whole, grad_op, 3 ranks": (3, 6, [*WHOLE, *every_model("strategy=grad_op")]),
    "whole, replicate": (2, 6, [*WHOLE, *every_model("strategy=replicate")]),
    "mixed, 3 ranks, accumulation, batch 5": (3, 5, [*MIXED, *ACCUMULATE]),
    "hybrid, 2x2 ranks, accumulation": (
        4,
        6,
        [*MIXED, "models.unet.strategy=hybrid", "fsdp.group_size=2", *ACCUMULATE],
    ),
    "offload, accumulation": (2, 6, [*MIXED, "fsdp.offload=true", "train.micro_batch_size=2"]),
    "fsdp1, sampling": (
        2,
        6,
        ["fsdp.engine=fsdp1", "fsdp.activation_checkpointing=true", "sample.every=4", "sample.steps=2"],
    ),
    "fsdp1, mixed, 3 ranks, batch 5": (
        3,
        5,
        ["fsdp.engine=fsdp1", *MIXED, *ACCUMULATE, "sample.every=4", "sample.steps=2"],
    ),
    "fsdp1, flat parameters": (2, 5, ["fsdp.engine=fsdp1", "fsdp.use_orig_params=false", *MIXED, *ACCUMULATE]),
    "fsdp1, hybrid, 2x2 ranks": (4, 6, ["fsdp.engine=fsdp1", *WHOLE, "fsdp.strategy=hybrid", "fsdp.group_size=2"]),
    "activation checkpointing": (2, 6, [*MIXED, *every_model("activation_checkpointing=true")]),
    "sampling and loader workers": (2, 6, [*MIXED, "sample.every=4", "sample.steps=2", "data.workers=2"]),
}
# Each policy, strategy and engine in these is also in one of the others.
WIDE_LAYOUTS = (
    *("layer, grad_op, batch 5", "layer, replicate, accumulation", "size, grad_op, accumulation"),
    *("size, replicate, 3 ranks", "whole, grad_op, 3 ranks", "whole, replicate", "fsdp1, mixed, 3 ranks, batch 5"),
    *("fsdp1, hybrid, 2x2 ranks", "fsdp1, sampling"),
)
SUBSETS = [subset for size in (1, 2, 3) for subset in itertools.combinations(MODELS, size)]
USUAL_SUBSETS = [("unet",), ("text_encoder", "vae")]


@pytest.mark.parametrize("layout", [wide(name) if name in WIDE_LAYOUTS else name for name in LAYOUTS])
def test_layout_matches_plain_pytorch(layout, settings, expected):
    ranks, batch_size, changes = LAYOUTS[layout]
    run = train(*settings, *changes, f"train.batch_size={batch_size}", ranks=ranks)
    assert_follows(run, expected(batch_size=batch_size))


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 2e-2), wide("fp16", 3e-3)])
def test_half_precision_follows_fp32(precision, tolerance, settings, expected, base):
    run = train(*settings, f"precision={precision}", "precision.initial_scale=1024", "models.vae.mode=train")
    wanted = expected(trained=MODELS)
    assert run.losses == pytest.approx(wanted.losses, rel=tolerance)
    assert run.losses != pytest.approx(wanted.losses, rel=1e-6)
    assert [row["grad_norm"] for row in run.metrics] == pytest.approx(
        [r["grad_norm"] for r in wanted.rows], rel=10 * tolerance
    )
    assert {weight.dtype for weight in run.weights.values()} == {torch.float32}
    trained = weights_of(reference.modules_of(wanted.pipe))
    assert_same_updates(run.weights, trained, exported_weights(base), 5 * tolerance)


@pytest.mark.parametrize("trained", [each if each in USUAL_SUBSETS else wide(each) for each in SUBSETS], ids="+".join)
def test_any_subset_trains_and_the_rest_is_unchanged(trained, settings, expected, base):
    """Includes a frozen UNet between a trained text encoder and a trained VAE."""
    modes = [f"models.{name}.mode={'train' if name in trained else 'frozen'}" for name in MODELS]
    run = train(*settings, *modes, "train.steps=3")
    assert_follows(run, expected(trained=trained, steps=3))
    before, after = exported_weights(base), run.weights
    for name in MODELS:
        keys = [key for key in before if key.startswith(f"{name}.")]
        if name in trained:
            assert all(not torch.equal(before[key], after[key]) for key in keys if key.endswith("weight"))
        else:
            assert_identical({key: after[key] for key in keys}, {key: before[key] for key in keys})


@pytest.mark.smoke
@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
def test_loss_options(prediction, quick, images, tmp_path):
    """At this dropout, some steps drop all the captions of one rank."""
    tiny.tiny_pipeline(prediction=prediction).save_pretrained(tmp_path / "model")
    options = ["task.min_snr_gamma=0.5", "task.noise_offset=0.2", "task.caption_dropout=0.6"]
    run = train(*quick, *options, f"pipeline.path={tmp_path / 'model'}")
    assert_follows(run, reference.train(tmp_path / "model", images, gamma=0.5, offset=0.2, dropout=0.6))
