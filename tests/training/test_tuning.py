"""`backend.tune`. The trials are real, and only their times are made up, so that no test depends on a clock."""

import dataclasses
import shutil
from dataclasses import dataclass
from datetime import timedelta

import pytest
import torch
import yaml
from torch.nn.functional import scaled_dot_product_attention

from tests.support import toys
from tests.support.compare import assert_follows, assert_identical, assert_metrics, without_timings
from tests.support.operators import TapedGraphs
from tests.support.ranks import train
from trainer.distributed import cuda
from trainer.errors import EXIT_RESTART
from trainer.settings import BackendConfig
from trainer.training import tuning

TUNE, NO_COMPILE = "backend.tune=true", "fsdp.compile=false"


@dataclass
class Timed:
    """Each setting multiplies the time of a step by its factor. `compiled` takes the place of a compiled block."""

    seconds: float = 1.0
    channels_last: float = 0.5
    compile: float = 0.5
    cuda_graphs: float | None = None
    compiled: str | None = None

    def __call__(self, rank):
        if self.cuda_graphs:
            TapedGraphs()(rank)
        if self.compiled:
            torch.compile = lambda forward, **_: lambda *args: self.call_compiled(rank, forward, args)
        tuning._FAILURE_WAIT = timedelta(seconds=5 if self.compiled == "fails on rank 1" else 60)

        def timed(run, *arguments, run_trial=tuning.run_trial):
            print(f"rank {rank} runs a trial", flush=True)
            backend, seconds = run.config.backend, self.seconds
            seconds *= self.channels_last if backend.channels_last else 1
            seconds *= self.cuda_graphs if backend.cuda_graphs else 1
            seconds *= self.compile if any(model.compile for model in run.config.models.values()) else 1
            return dataclasses.replace(run_trial(run, *arguments), step_seconds=seconds, total_seconds=5 * seconds)

        tuning.run_trial, tuning._MOST_TIMED_STEPS = timed, 1

    def call_compiled(self, rank, forward, args):
        if self.compiled == "fails" or (self.compiled == "fails on rank 1" and rank == 1):
            raise RuntimeError("no C++ compiler")
        output = forward(*args)
        if self.compiled == "wrong gradient":
            return 1.1 * output - 0.1 * output.detach()
        return output + (self.compiled == "wrong loss")


def tuned_line(run):
    [line] = [line for line in run.output.splitlines() if line.startswith("Tuned")]
    return line


def test_a_faster_path_is_kept_changes_no_result_and_resumes_exactly(settings, expected, tmp_path):
    job = *settings, TUNE, NO_COMPILE, "checkpoint.every=6"
    whole = train(*job, prepare=Timed())
    assert "backend.channels_last=true, 2.00x as fast." in tuned_line(whole)
    assert yaml.safe_load((whole.folder / "config.yaml").read_text())["backend"]["channels_last"] is True
    assert_follows(whole, expected())

    killed = shutil.copytree(whole.folder, tmp_path / "killed", ignore=shutil.ignore_patterns("export", "step-*10"))
    resumed = train(*job, f"output_dir={killed}", prepare=Timed(channels_last=2))
    assert "step-00000006" in resumed.output
    assert tuned_line(resumed) == "Tuned as before: backend.channels_last=true"
    assert "runs a trial" not in resumed.output
    assert without_timings(resumed.metrics) == without_timings(whole.metrics)
    assert_identical(resumed.weights, whole.weights)


def test_a_slower_path_is_dropped_and_graphs_are_tried_where_nothing_is_sharded(settings, expected):
    run = train(*settings, TUNE, NO_COMPILE, ranks=1, prepare=Timed(channels_last=1.25, cuda_graphs=0.5))
    assert "backend.cuda_graphs=true, 2.00x as fast. Dropped: channels-last (0.80x as fast)." in tuned_line(run)
    assert_follows(run, expected())


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("fails", "RuntimeError: no C++ compiler"),
        ("wrong loss", "is off by"),
        ("wrong gradient", "the gradient of first in train is off by"),
    ],
)
def test_a_path_that_fails_or_disagrees_is_dropped(fault, reason, toy):
    run = train(*toy, TUNE, prepare=Timed(compiled=fault))
    assert "no change. Dropped: compile (" in tuned_line(run)
    assert reason in tuned_line(run)
    assert_metrics(run, toys.fit(models := toys.start()))
    toys.assert_exported(run, models)


def test_a_path_that_fails_on_one_rank_is_left_out_of_the_next_start(toy):
    faulty = Timed(compiled="fails on rank 1")
    assert "failed on rank 1" in train(*toy, TUNE, prepare=faulty, status=EXIT_RESTART).output
    run = train(*toy, TUNE, prepare=faulty)
    assert "compile (it failed on some ranks only)" in tuned_line(run)
    assert_metrics(run, toys.fit(toys.start()))


def test_keys_that_the_user_set_stay_and_other_devices_are_tuned_again(toy):
    job = *toy, TUNE, "models.last.compile=false"
    assert ": models.first.compile=true, 2.00x" in tuned_line(
        train(*job, "train.stop_at=2", prepare=Timed(compiled="right"))
    )
    assert "Dropped: compile (0.50x as fast)" in tuned_line(
        train(*job, ranks=1, prepare=Timed(compile=2, compiled="right"))
    )


def test_tuning_with_nothing_left_to_try_says_so(toy):
    run = train(*toy, TUNE, "fsdp.compile=false", "train.stop_at=1", prepare=Timed())
    assert run.output.count("warning: backend.tune=true has no effect") == 1


@pytest.mark.parametrize(("steps", "seconds", "trials"), [(199, 100, 0), (200, 0.1, 1), (200, 3.5, 1), (200, 100, 2)])
def test_auto_tunes_only_what_the_run_repays(steps, seconds, trials, toy):
    run = train(*toy, f"train.steps={steps}", "train.stop_at=1", ranks=1, prepare=Timed(seconds, compiled="right"))
    assert run.output.count("runs a trial") == trials


def test_auto_gives_a_users_own_code_no_path_that_a_later_step_could_trip_over(toy):
    job = *toy, "+models.conv={_target_: torch.nn.Conv2d, args: {in_channels: 1, out_channels: 1, kernel_size: 1}}"
    run = train(
        *job, "train.steps=200", "train.stop_at=1", ranks=1, prepare=Timed(100, cuda_graphs=0.5, compiled="right")
    )
    assert tuned_line(run).endswith("models.first.compile=true models.last.compile=true, 2.00x as fast.")


@dataclass
class Counting(toys.Regression):
    def loss(self, models, batch, phase):
        self.calls = getattr(self, "calls", 0) + 1
        return super().loss(models, batch, phase) * self.calls


def test_trials_leave_no_trace_in_a_task_or_its_models(toy, tmp_path):
    job = *toy, f"task._target_={__name__}.Counting", "models.first._target_=tests.support.toys.Stateful"
    tuned = train(*job, TUNE, ranks=1, prepare=Timed(compiled="right"))
    plain = train(*job, f"output_dir={tmp_path / 'plain'}", ranks=1)
    assert "compile=true" in tuned_line(tuned)
    assert without_timings(tuned.metrics) == without_timings(plain.metrics)
    assert_identical(tuned.weights, plain.weights)


@pytest.mark.wide
def test_really_compiled_blocks_with_dropout_agree(toy):
    run = train(*toy, "models.first._target_=tests.support.toys.Stateful", TUNE, prepare=Timed())
    assert "models.first.compile=true models.last.compile=true" in tuned_line(run)


@pytest.fixture
def choose_kernels():
    yield lambda attention: cuda.choose_kernels(BackendConfig(attention=attention))
    cuda.choose_kernels(BackendConfig())
    torch.backends.cuda.enable_cudnn_sdp(True)


def test_cudnns_attention_is_off_unless_it_is_chosen_and_torchs_function_stays(choose_kernels):
    choose_kernels("cudnn")
    choose_kernels(None)
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.nn.functional.scaled_dot_product_attention is scaled_dot_product_attention


@pytest.mark.parametrize(
    ("keys", "is_masked", "may_use_cudnn"), [(192, True, False), (192, False, True), (128, True, True)]
)
def test_cudnn_never_gets_the_masked_lengths_at_which_it_fails(keys, is_masked, may_use_cudnn, choose_kernels):
    allowed = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
            return func(*args, **(kwargs or {}))

    query, key = torch.randn(1, 2, 5, 8), torch.randn(1, 2, keys, 8)
    mask = torch.rand(5, keys) < 0.9 if is_masked else None
    choose_kernels("cudnn")
    with Watch():
        found = torch.nn.functional.scaled_dot_product_attention(query, key, key, attn_mask=mask, scale=0.5)
    assert allowed[-1] == may_use_cudnn
    torch.testing.assert_close(found, scaled_dot_product_attention(query, key, key, attn_mask=mask, scale=0.5))
