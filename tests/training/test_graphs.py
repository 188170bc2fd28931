"""`backend.cuda_graphs`, with tapes of operators in place of the graphs. test_gpu.py has the real ones."""

import pytest

from tests.support import tiny, toys
from tests.support.compare import assert_follows, assert_identical, assert_metrics, without_timings
from tests.support.operators import TapedGraphs
from tests.support.ranks import train

GRAPHS = "backend.cuda_graphs=true", "fsdp.strategy=replicate"


def test_replays_match_plain_pytorch(settings, expected):
    """A rank's three rows are micro-batches of two shapes. The short batch that ends an epoch has the second."""
    run = train(
        *settings, *GRAPHS, "train.micro_batch_size=2", "sample.every=4", "sample.steps=1", prepare=TapedGraphs()
    )
    assert_follows(run, expected())
    assert run.output.count("rank 1 captured") == 2
    assert run.output.count("rank 1 replayed") == 2 + 6 * 2 + 3, "the checks, then all micro-steps after step 1"


def test_each_shape_phase_and_key_has_a_graph_and_the_checks_leave_no_trace(settings, tmp_path):
    tiny.write_images(tmp_path / "data" / "wide", 4, (16, 8))
    tiny.write_images(tmp_path / "data" / "tall", 4, (8, 16))
    settings = ["+experiment=vae_gan", *(s for s in settings[1:] if not s.startswith("models"))]
    settings += [f"data.path={tmp_path / 'data'}", "data.resolution=12", "data.buckets=true", "data.bucket_step=2"]
    settings += ["train.batch_size=2", "train.steps=8", "task.adversarial_from=5", "models.discriminator.args.width=4"]
    settings += ["models.discriminator.args.layers=1", "precision=bf16"]
    run = train(*settings, *GRAPHS, ranks=1, prepare=TapedGraphs())
    eager = train(*settings, f"output_dir={tmp_path / 'eager'}", ranks=1)
    assert run.output.count("captured") == 2 * 2 * 2
    assert without_timings(run.metrics) == without_timings(eager.metrics)
    assert_identical(run.weights, eager.weights)


@pytest.mark.smoke
def test_dropout_batch_statistics_and_the_loss_scale_go_on_as_without_graphs(toy, tmp_path):
    """The first steps overflow, and their gradients cannot be compared."""
    settings = *toy, "models.first._target_=tests.support.toys.Stateful", "precision=fp16", "train.steps=12"
    settings = *settings, f"precision.initial_scale={2**19}", "precision.growth_interval=3"
    run = train(*settings, *GRAPHS, ranks=1, prepare=TapedGraphs())
    eager = train(*settings, f"output_dir={tmp_path / 'eager'}", ranks=1)
    assert "replayed" in run.output
    assert "runs eagerly" not in run.output
    assert [row["skipped"] for row in run.metrics][:2] == [True, True]
    assert without_timings(run.metrics) == without_timings(eager.metrics)
    assert_identical(run.weights, eager.weights)


@pytest.mark.parametrize(
    ("kind", "broken", "reason"),
    [
        ("plain", True, "the replay's gradients are"),
        ("reads a tensor", False, "synchronizing"),
        ("draws on the host", False, "random numbers on the host"),
        ("rebinds a buffer", False, "replaces the buffer first.table"),
        ("reads the step", False, "Regression reads self.step"),
    ],
)
def test_what_cannot_be_replayed_says_so_and_runs_eagerly(kind, broken, reason, toy):
    run = train(*toy, *GRAPHS, f"+task.kind={kind}", prepare=TapedGraphs(broken))
    [line] = [line for line in run.output.splitlines() if "rank 0 runs eagerly" in line]
    assert reason in line
    assert_metrics(run, toys.fit(models := toys.start()))
    toys.assert_exported(run, models)


def test_sharded_models_are_refused(toy, tmp_path):
    run = train(*toy, "backend.cuda_graphs=true", prepare=TapedGraphs(), status=2)
    assert "sharded or offloaded: first, last" in run.output
    assert not (tmp_path / "run").exists()


def test_settings_of_cuda_are_reported_elsewhere(toy):
    keys = "backend.cuda_graphs", "backend.cudnn_benchmark", "checkpoint.pinned_staging"
    run = train(*toy, *(f"{key}=true" for key in keys), "checkpoint.every=2")
    assert all(f"{key} has no effect" in run.output for key in keys)
    assert_metrics(run, toys.fit(models := toys.start()))
    toys.assert_exported(run, models)
