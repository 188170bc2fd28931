"""What a forward pass changes, it changes as in plain PyTorch, on any layout and across a resume."""

import json
import re
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

from tests.support import reference, stateful
from tests.support.marks import wide
from tests.support.ranks import train
from tests.support.stateful import BATCH, JOBS, POINTS, RATE, assert_all_match, base_settings, error, train_jobs
from trainer.distributed.parallel_dims import ParallelDims
from trainer.sharding.state.agreement import Reduction

RECOMPUTED = "fsdp.activation_checkpointing=true"
BF16 = 6e-2
WITHOUT_A_RULE = [job for job in JOBS if job != "statistics"]


@pytest.mark.parametrize(
    ("ranks", "settings", "tolerance"),
    [
        pytest.param(1, ["precision=bf16"], BF16, id="one device in bf16", marks=pytest.mark.smoke),
        pytest.param(1, [RECOMPUTED], 1e-4, id="one device, recomputed"),
        pytest.param(2, [RECOMPUTED], 1e-4, id="sharded, recomputed"),
        pytest.param(2, ["precision=bf16", "fsdp.strategy=grad_op"], BF16, id="grad_op in bf16"),
        pytest.param(2, ["fsdp.strategy=replicate"], 1e-4, id="replicated"),
        wide(3, ["fsdp.wrap_policy=size", "fsdp.min_params=1", "fsdp.prefetch=1"], 1e-4),
        wide(2, ["fsdp.offload=true"], 1e-4),
        wide(4, ["fsdp.strategy=hybrid", "fsdp.group_size=2"], 1e-4),
    ],
)
def test_stateful_modules_match_plain_pytorch(ranks, settings, tolerance, tmp_path):
    run = train_jobs(JOBS, tmp_path, *settings, ranks=ranks, declared=ranks > 1)
    assert_all_match(run, JOBS, tolerance=tolerance)
    assert run.output.count("starts again") == 1


@pytest.mark.wide
@pytest.mark.parametrize("ranks", [1, 2])
def test_compiled_blocks_keep_their_writes(ranks, tmp_path):
    jobs = ["codebook", "act_norm", "max_norm"]
    run = train_jobs(jobs, tmp_path, "fsdp.compile=true", "precision=bf16", ranks=ranks, seconds=800)
    assert_all_match(run, jobs, tolerance=BF16)


def test_they_resume_on_another_layout_and_validation_leaves_them_alone(tmp_path):
    torch.save(POINTS[:5] + 1, tmp_path / "held.pt")
    settings = f"task._target_={__name__}.Validated", f"validation.path={tmp_path / 'held.pt'}", "validation.every=1"
    jobs = [*JOBS, "recurrent", "observed", "by_children"]
    first = train_jobs(jobs, tmp_path, *settings, "train.stop_at=2", ranks=1, declared=False)
    run = train_jobs(jobs, tmp_path, *settings)
    assert (first.output + run.output).count("starts again") == 1
    assert_all_match(run, jobs)


@dataclass
class Validated(stateful.SideBySide):
    def validation_dataset(self, path):
        return torch.load(path)


@pytest.mark.parametrize("ranks", [1, 2])
def test_each_micro_step_changes_them_once_however_often_it_is_run(ranks, tmp_path):
    settings = "+task.looks_ahead=true", RECOMPUTED, f"train.micro_batch_size={2 // ranks}"
    run = train_jobs(JOBS, tmp_path, *settings, ranks=ranks)
    assert_all_match(run, WITHOUT_A_RULE, micro_batch=2)
    assert_all_match(run, ["statistics"])  # whose rules give the whole batch's result
    assert "note: Each micro-step changes" in run.output


@pytest.mark.parametrize(("ranks", "settings", "tolerance"), [(1, ["precision=bf16"], BF16), wide(2, [], 1e-4)])
def test_a_write_that_first_comes_late_is_kept(ranks, settings, tolerance, tmp_path):
    run = train_jobs(["late_reset"], tmp_path, *settings, "checkpoint.every=2", ranks=ranks)
    assert "A forward pass changes late_reset.blocks.0.inner.gain" in run.output
    assert "Resuming from" in run.output
    assert_all_match(run, ["late_reset"], tolerance=tolerance)


@pytest.mark.parametrize(("job", "name"), [("moco", "queue"), ("act_norm", "blocks.0.inner.log_scale")])
def test_ranks_that_disagree_stop_at_the_first_step_with_advice_that_works(job, name, tmp_path):
    run = train_jobs([job], tmp_path, declared=False, status=1)
    assert f"{job}.{name}" in run.output
    assert "Traceback" not in run.output
    assert not run.metrics
    advice = re.search(r"set '(\S+)'", run.output)[1]
    assert_all_match(train_jobs([job], tmp_path, advice, declared=False), [job])


class Counter(nn.Linear):
    def __init__(self, from_call=0):
        super().__init__(4, 4)
        self.from_call, self.calls = from_call, 0
        self.register_buffer("seen", torch.tensor(0.0))

    def forward(self, points):
        self.calls += 1
        if self.calls > self.from_call:
            self.seen.data += points.sum() if self.from_call else len(points)
        return super().forward(points)


def counter(tmp_path, **arguments):
    model = {"_target_": f"{__name__}.Counter", "args": arguments, "mode": "train", "lr": RATE}
    return *base_settings(tmp_path, f"{__name__}.Called"), f"+models.net={stateful.flow(model)}"


@dataclass
class Called(stateful.SideBySide):
    def loss(self, models, batch, phase):
        if self.looks_ahead:
            models.total(batch["sample_weight"].sum())
        return error(models["net"](batch["points"]))


def test_a_count_of_rows_is_not_halved_though_the_ranks_agree_on_it(tmp_path):
    assert (
        "net.seen grew by a multiple of one rank's rows"
        in train(*counter(tmp_path), "+task.looks_ahead=true", status=1).output
    )
    run = train(*counter(tmp_path), "models.net.state.sum=[seen]")
    assert run.weights["net.seen"] == 6 + 6 + 1 + 6 + 6


def test_state_that_begins_late_costs_no_step_and_is_checked_too(tmp_path):
    run = train(*counter(tmp_path, from_call=3), "train.stop_at=4", ranks=1)
    assert run.output.count("starts again") == 1
    state = json.loads(next(run.folder.glob("checkpoints/*4/state.json")).read_text())
    assert state["progress"]["changed_state"] == ["net.calls", "net.seen"]
    stopped = train(*counter(tmp_path / "two", from_call=3), status=1)
    assert "other values in net.seen on different ranks" in stopped.output
    assert len(stopped.metrics) <= 3


class Baseline(nn.Module):
    def __init__(self):
        super().__init__()
        self.level = nn.Parameter(torch.full((), 300.0))
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, mean):
        self.level.data += 0.25
        self.mean.lerp_(mean, 0.5)
        return self.mean + (self.level - 300)


@dataclass
class Normalising(stateful.SideBySide):
    """State of the whole batch, in a frozen model and in the task."""

    def setup(self, config, pipeline):
        super().setup(config, pipeline)
        self.state = {"rows": 0, "firsts": torch.zeros(0), "scale": np.ones(1)}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = dict(state)

    def loss(self, models, batch, phase):
        return normalising(
            self.state, models["baseline"], models["net"], batch["points"], models.gather(batch["points"])
        )


def normalising(state, baseline, net, points, everyone):
    state["rows"] += len(everyone)
    state["firsts"] = torch.cat([state["firsts"], everyone[:, 0]])
    state["scale"] = state["scale"] * 0.9
    shift = baseline(everyone.mean(0)) + state["firsts"].mean() + state["rows"] / 99
    return error(net((points - shift) * state["scale"].item()))


def test_state_of_the_whole_batch_changes_once_a_step_and_is_resumed_and_exported(tmp_path):
    linear = {"_target_": "torch.nn.Linear", "args": {"in_features": 4, "out_features": 4}, "mode": "train", "lr": RATE}
    settings = *base_settings(tmp_path, f"{__name__}.Normalising"), f"+models.net={stateful.flow(linear)}"
    settings = *settings, f"+models.baseline._target_={__name__}.Baseline", "models.baseline.dtype=bf16"
    train(*settings, "train.micro_batch_size=1", "train.stop_at=2")
    run = train(*settings, "train.micro_batch_size=2", ranks=1)

    state, baseline = {"rows": 0, "firsts": torch.zeros(0), "scale": np.ones(1)}, Baseline().requires_grad_(False)
    stateful.assert_matches(
        run, "net", lambda: nn.Linear(4, 4), lambda net, points: normalising(state, baseline, net, points, points)
    )
    torch.testing.assert_close(stateful.exported_state(run.folder / "export" / "baseline"), baseline.state_dict())
    torch.testing.assert_close(torch.load(run.folder / "export" / "task_state.pt", weights_only=False), state)


@dataclass
class Forgetful(Called):
    """It has no `state_dict`."""

    level: float = 0.0
    state_rules = {"level": "mean"}  # noqa: RUF012

    def loss(self, models, batch, phase):
        losses = error(models["net"](batch["points"] - self.level))
        self.level += (batch["points"].mean().item() - self.level) / 2
        return losses


def test_a_tasks_attribute_is_state_too(tmp_path):
    settings = *counter(tmp_path, from_call=99), f"task._target_={__name__}.Forgetful"
    train(*settings, "train.stop_at=2")
    run, task = train(*settings, ranks=1), Forgetful()
    stateful.assert_matches(
        run, "net", lambda: Counter(99), lambda net, rows: task.loss({"net": net}, {"points": rows}, "")
    )


@dataclass
class Unsavable(Called):
    def state_dict(self):
        return {"schedule": range}

    def load_state_dict(self, state):
        pass


def test_state_that_is_not_data_is_refused_at_the_first_step(tmp_path):
    run = train(*counter(tmp_path, from_call=99), f"task._target_={__name__}.Unsavable", ranks=1, status=1)
    assert "the task's schedule cannot go into a checkpoint" in run.output
    assert not run.metrics


def quantiser(**options):
    from vector_quantize_pytorch import VectorQuantize

    return nn.Sequential(nn.Linear(4, 4), VectorQuantize(4, 5, dead_code_threshold_ratio=0.0, **options))


def quantised(net, points):
    codes, _, commitment = net(points[:, None])
    return error(codes) + commitment


@dataclass
class Quantised(stateful.SideBySide):
    def loss(self, models, batch, phase):
        return quantised(models["net"], batch["points"])


def test_a_stock_vector_quantiser_matches_across_a_resume(tmp_path):
    options = {"sync_codebook": False, "affine_param": True}  # which has buffers that start as None
    model = {"_target_": f"{__name__}.quantiser", "args": options, "mode": "train", "lr": RATE}
    settings = *base_settings(tmp_path, f"{__name__}.Quantised"), f"+models.net={stateful.flow(model)}"
    train(*settings, "train.stop_at=2", ranks=1)
    run = train(*settings, "models.net.state.gather=[*]")
    stateful.assert_matches(run, "net", lambda: quantiser(**options), quantised, tolerance=1e-3)


def test_a_module_that_synchronises_itself_counts_no_row_twice(tmp_path):
    model = {"_target_": f"{__name__}.quantiser", "mode": "train", "lr": RATE}
    settings = *base_settings(tmp_path, f"{__name__}.Quantised"), f"+models.net={stateful.flow(model)}"
    assert "net.1._codebook calls torch.distributed itself, and this run" in train(*settings, status=1).output
    assert "once for every rank" in train(*settings, "models.net.state.gather=[*]", status=1).output
    both = train(*settings, "train.batch_size=5")
    alone = train(*settings, "train.batch_size=5", f"output_dir={tmp_path / 'alone'}", ranks=1)
    torch.testing.assert_close(both.weights, alone.weights, atol=1e-4, rtol=1e-4)


def test_an_export_loads_by_its_card_and_as_a_base(tmp_path):
    jobs = ["annealed", "lazy_mean"]
    export = train_jobs(jobs, tmp_path, ranks=1).folder / "export"
    code, loaded = re.search(r"```python\n(.*?)```", (export / "README.md").read_text(), re.S)[1], {}
    exec(code.replace("THIS_FOLDER", str(export)), loaded)
    assert loaded["annealed"].blocks[0].inner.schedule == {"calls": 5}
    mean = loaded["lazy_mean"].blocks[0].inner.mean

    bases = [f"models.{job}.path={export / job}" for job in jobs]
    again = train_jobs(jobs, tmp_path / "again", *bases, "train.steps=1", ranks=1).folder / "export"
    assert stateful.exported_state(again / "annealed")["blocks.0.inner._extra_state"] == {"calls": 6}
    first_batch = POINTS[reference.batches(len(POINTS), BATCH, 1)[0][1]]
    found = stateful.exported_state(again / "lazy_mean")["blocks.0.inner.mean"]
    torch.testing.assert_close(found, mean.lerp(first_batch.mean(0), 0.5))


def test_an_average_takes_the_state_of_its_source(tmp_path):
    jobs = ["codebook", "normaliser"]
    averages = [f"+models.{job}_average={{ema_of: {job}, ema: 0.5}}" for job in jobs]
    settings = *averages, f"task._target_={__name__}.WithAverages"
    train_jobs(jobs, tmp_path, *settings, "train.stop_at=2")
    weights = train_jobs(jobs, tmp_path, *settings, ranks=1).weights
    for job, key in ("codebook", "blocks.0.inner.codes"), ("normaliser", "blocks.0.inner.history"):
        assert torch.equal(weights[f"{job}_average.{key}"], weights[f"{job}.{key}"])


@dataclass
class WithAverages(stateful.SideBySide):
    def loss(self, models, batch, phase):
        return {job: JOBS[job].loss(models[job], batch["points"]) for job in self.config.models if job in JOBS}


def test_fsdp1_keeps_buffers_and_attributes_and_refuses_writes_to_parameters(tmp_path):
    jobs = ["statistics", "normaliser", "annealed"]
    assert_all_match(train_jobs(jobs, tmp_path, "fsdp.engine=fsdp1", "fsdp.wrap_policy=whole"), jobs)
    run = train_jobs(["act_norm"], tmp_path / "other", "fsdp.engine=fsdp1", status=2)
    assert "writes to parameters of act_norm, which FSDP1 would lose" in run.output


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("sum=[sen]", "'sen' matches no tensor or attribute. Did you mean 'seen'?"),
        wide("gather=[inner]", "'inner' matches no module"),
        wide("local=[weight]", "weight is a parameter"),
    ],
)
def test_a_wrong_declaration_is_refused(setting, message, tmp_path):
    assert message in train(*counter(tmp_path), f"models.net.state.{setting}", ranks=1, status=2).output


@dataclass
class Noisy(Called):
    def loss(self, models, batch, phase):
        return error(models["net"](batch["points"] + torch.randn_like(batch["points"])))


def test_a_run_says_that_random_draws_depend_on_the_layout(tmp_path):
    settings = *counter(tmp_path, from_call=99), "train.steps=1"
    assert "draws random numbers" in train(*settings, f"task._target_={__name__}.Noisy", ranks=1).output
    assert "draws random numbers" not in train(*settings, f"output_dir={tmp_path / 'quiet'}", ranks=1).output


@pytest.mark.parametrize("rule", ["sum", "mean"])
def test_state_that_starts_at_an_infinity_is_reduced_to_what_the_passes_leave(rule):
    reduction = Reduction(rule, torch.tensor([-torch.inf, torch.inf, -torch.inf, 1.0]))
    reduction.add(left := torch.tensor([2.0, 3.0, -torch.inf, 5.0]), share_of_rows=1.0)
    reduction.add(torch.full((4,), torch.inf), share_of_rows=0.0)  # of padding
    torch.testing.assert_close(reduction.result(ParallelDims("cpu", rank=0, size=1)), left)
