"""The keys that are `auto`, on CPU ranks that are told how much memory they have."""

import functools
import shutil

import pytest
import torch
import yaml

from tests.planning.test_planning import planned
from tests.support import toys
from tests.support.compare import assert_follows, assert_metrics
from tests.support.estimates import start_an_interpreter
from tests.support.marks import wide
from tests.support.ranks import command, config_of, train
from trainer.config.checks import apply_device_defaults, auto_keys
from trainer.errors import EXIT_RESTART
from trainer.planning.planner import Workload, open_planner, room_for_tensors
from trainer.training.passes import Passes

AUTO = "train.micro_batch_size=auto"


def just_room_for(peak):
    """A small device gives 10% to the allocator and an eighth to the libraries."""
    return f"backend.memory_gb={1.001 * peak / 0.775 / 1e9:.12f}"


def test_it_is_the_default_on_gpus_only(toy):
    def automatic(backend, *settings):
        return {key.rpartition(".")[2] for key in auto_keys(apply_device_defaults(config_of(*toy, *settings), backend))}

    assert automatic("cuda") == {"micro_batch_size", "strategy", "cache"}
    assert automatic("cuda", "train.micro_batch_size=2", "data.cache=false") == {"strategy"}
    assert automatic("cpu") == automatic("xla") == automatic("cuda", "fsdp.engine=fsdp1") == set()


def test_it_picks_a_size_that_fits_and_changes_no_result(settings, expected, capsys):
    settings = *settings, "train.batch_size=13"
    room = just_room_for(planned(capsys, *settings, "devices=2", "train.micro_batch_size=3")["peak"])
    run = train(*settings, AUTO, room, "fsdp.activation_checkpointing=false")
    assert "Chose train.micro_batch_size=3, for" in run.output
    assert "x micro-batch 3 x 3 accumulation" in run.output
    assert_follows(run, expected(batch_size=13))


@pytest.fixture
def crowded(capsys, tmp_path):
    """A run whose activations outweigh its weights, on a device that one sample just does not fit."""
    settings = "+experiment=sd_unet_te", "backend=cpu", "devices=1", "train.batch_size=2", "data.resolution=128"
    settings = *settings, "sample.every=0", "train.steps=1", "roles.denoiser=lora", f"output_dir={tmp_path / 'run'}"
    return *settings, AUTO, just_room_for(0.9 * planned(capsys, *settings, "train.micro_batch_size=1")["peak"])


@pytest.mark.wide
def test_it_recomputes_where_one_sample_does_not_fit(crowded):
    run = train(*crowded, ranks=1)
    assert "models.unet.activation_checkpointing=true" in run.output
    models = yaml.safe_load((run.folder / "config.yaml").read_text())["models"]
    assert [models[name]["activation_checkpointing"] for name in ("unet", "text_encoder")] == [True, None]


@pytest.mark.wide
def test_it_obeys_the_user_and_names_what_would_fit(crowded, tmp_path, capsys):
    run = train(*crowded, "fsdp.activation_checkpointing=false", ranks=1, status=2)
    assert "does not fit" in run.output
    assert not (tmp_path / "run").exists()
    [advice] = [line.split() for line in run.output.splitlines() if "activation_checkpointing=true" in line]
    assert planned(capsys, *crowded, *advice)["peak"] <= room_for_tensors(planned(capsys, *crowded)["budget"])


def test_a_task_that_cannot_be_estimated_trains_in_the_smallest_layout(toy):
    run = train(*toy, AUTO, "fsdp.strategy=auto", "+task.kind=needs real ranks")
    assert "train.micro_batch_size=1 models.first.strategy=full" in run.output
    assert "x micro-batch 1 x" in run.output
    assert "cannot be estimated (AssertionError" in run.output
    assert_metrics(run, toys.fit(models := toys.start()))
    toys.assert_exported(run, models)


@pytest.mark.parametrize("other", ["fsdp.engine=fsdp1", "backend=xla"])
def test_other_engines_refuse_it(other, capsys):
    command("+experiment=vae", AUTO, other, status=2)
    assert AUTO in capsys.readouterr().err


def test_what_fits_is_replicated_and_cached_to_the_same_result(settings, expected):
    run = train(*settings, "fsdp.strategy=auto", "data.cache=auto", "backend.memory_gb=8")
    config = yaml.safe_load((run.folder / "config.yaml").read_text())
    assert config["models"]["unet"]["strategy"] == "replicate"
    assert config["data"]["cache"] is True
    assert "output(s) were cached" in run.output
    assert_follows(run, expected())


def test_what_does_not_fit_whole_is_sharded(settings, capsys):
    job = *settings, "devices=2", "train.micro_batch_size=1"
    room = just_room_for(0.95 * planned(capsys, *job, "fsdp.strategy=replicate")["peak"])
    assert planned(capsys, *job, "fsdp.strategy=auto", room)["models"]["unet"]["shards"] == 2


def test_replicas_are_not_chosen_where_the_host_would_hold_one_for_each_rank(settings, capsys):
    job = *settings, "fsdp.strategy=auto", "backend.memory_gb=8", "devices=2"
    models = planned(capsys, *job, "models.unet.offload=true")["models"]
    assert [models[name]["strategy"] for name in ("unet", "text_encoder")] == ["full", "replicate"]
    with open_planner(config_of(*job), 2, 1, Workload(snapshot_room=1000)) as planner:
        assert planner.choose(8e9)[0]["models.unet.strategy"] == "grad_op"


def fill_the_disk(rank):
    usage = shutil.disk_usage("/")
    shutil.disk_usage = lambda folder: usage._replace(free=1000)


@pytest.mark.parametrize(("steps", "prepare"), [(1, None), wide(10, fill_the_disk)])
def test_nothing_is_cached_for_one_pass_over_the_data_or_on_a_full_disk(steps, prepare, settings):
    run = train(*settings, "data.cache=auto", f"train.steps={steps}", ranks=1, prepare=prepare)
    assert yaml.safe_load((run.folder / "config.yaml").read_text())["data"]["cache"] is False
    assert "were cached" not in run.output


def run_out_of_memory(most_rows, rank):
    """From step 2 on, and on one rank, while the other waits for it."""

    def passes(self, work, whole, state, batch, run=Passes._forward_and_backward):
        if rank == 1 and self._task.step > 1 and len(batch["sample_weight"]) > most_rows:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return run(self, work, whole, state, batch)

    Passes._forward_and_backward = passes


def test_the_estimate_runs_in_a_new_interpreter(toy):
    run = train(*toy, AUTO, "train.stop_at=1", ranks=1, prepare=start_an_interpreter)
    assert "Chose train.micro_batch_size=4" in run.output


def test_a_run_that_runs_out_of_memory_goes_on_with_a_smaller_micro_batch(toy):
    job = *toy, AUTO, "checkpoint.every=1", "checkpoint.asynchronous=false"
    crowd = functools.partial(run_out_of_memory, 1)
    assert "takes a smaller layout" in train(*job, prepare=crowd, status=EXIT_RESTART).output
    run = train(*job, prepare=crowd)
    assert "the run uses train.micro_batch_size=1" in run.output
    assert_metrics(run, toys.fit(models := toys.start()))
    toys.assert_exported(run, models)


@pytest.mark.parametrize(
    ("card", "settings"),
    [
        (8, ["pipeline=sd15", "roles.denoiser=lora", "roles.text_encoders=frozen"]),
        wide(80, ["pipeline=sdxl"]),
        wide(48, ["pipeline=flux", "roles.denoiser=lora", "roles.text_encoders=frozen"]),
    ],
)
def test_the_defaults_fit_the_usual_cards(card, settings, capsys):
    plan = planned(capsys, "+experiment=sd_unet_te", *settings, f"backend.memory_gb={card}")
    assert 0.5 * card < plan["peak"] / 1e9 < 0.9 * card - 1
    assert not any("offload" in key for key in plan["overrides"])
