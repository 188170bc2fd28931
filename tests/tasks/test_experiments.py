"""Every experiment against its plain-PyTorch version, on two layouts joined by a checkpoint."""

from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support import experiments, reference, tiny
from tests.support.compare import assert_metrics, assert_same_updates, weights_of
from tests.support.experiments import CASES, settings_of
from tests.support.marks import wide, wide_but
from tests.support.ranks import exported_weights, train
from trainer.config.compose import choices


@pytest.fixture
def case_of(base, images, tmp_path):
    return lambda name: CASES[name](base, images, tmp_path / "data")


def final_weights(case):
    added = {name: model for name, (model, _) in case.added.items()}
    return weights_of(added | (reference.modules_of(case.pipe) if case.pipe else {}))


@pytest.fixture
def start_of(base, images, tmp_path):
    """The weights of a case that takes no step."""

    def start(name):
        with mock.patch.object(experiments, "fit"):
            return final_weights(CASES[name](base, images, tmp_path / "start"))

    return start


@pytest.mark.parametrize("name", CASES)
def test_matches_plain_pytorch(name, case_of, settings):
    case = case_of(name)
    settings = [*settings_of(case, settings), "sample.every=4", "sample.steps=2", "sample.per_prompt=1"]
    train(*settings, "train.stop_at=4", "train.micro_batch_size=2", f"fsdp.offload={name == 'llava'}")
    case.check(train(*settings, ranks=1))


@pytest.mark.parametrize("name", ["vae_gan", "lora_and_ema", "llava"])
def test_matches_plain_pytorch_under_fsdp1(name, case_of, settings):
    case = case_of(name)
    case.check(train(*settings_of(case, settings), "fsdp.engine=fsdp1", "fsdp.wrap_policy=whole"))


def test_a_model_called_twice_under_grad_op(case_of, start_of, settings, tmp_path):
    case = case_of("llava")
    settings = [*settings_of(case, settings), "fsdp.strategy=grad_op", "train.micro_batch_size=2"]
    case.check(train(*settings))
    half = train(*settings, "precision=bf16", "precision.reduce=bf16", f"output_dir={tmp_path / 'half'}")
    assert_metrics(half, case.rows, tolerance=5e-3)
    assert_same_updates(half.weights, final_weights(case), start_of("llava"), 0.2)


def test_phases_leak_no_gradients_that_wait_for_the_last_micro_step(case_of, settings):
    case, layout = case_of("vae_gan"), ["models.vae.strategy=grad_op", "models.discriminator.strategy=replicate"]
    case.check(train(*settings_of(case, settings), *layout, "train.micro_batch_size=2"))


@pytest.fixture(scope="module")
def averaged_gan(base, images, shared_settings, tmp_path_factory):
    """The VAE runs without a backward pass just before each evaluation, and trains again just after it."""
    folder = tmp_path_factory.mktemp("averaged")
    settings = settings_of(CASES["vae_gan"](base, images, folder / "data"), shared_settings)
    settings += ["models.vae.ema=0.9", "train.steps=4", "schedule=constant", "schedule.warmup_steps=0"]
    settings += ["validation.fraction=0.2", "validation.every=3", "sample.every=2", "fsdp.wrap_policy=whole"]
    return settings, train(*settings, f"output_dir={folder / 'run'}", ranks=1)


@pytest.mark.parametrize(
    "layout",
    [
        ["fsdp.engine=fsdp1"],
        wide(["fsdp.engine=fsdp1", "fsdp.use_orig_params=false"]),
        ["models.discriminator.strategy=replicate", "fsdp.prefetch=1"],
    ],
    ids=["fsdp1", "flat parameters", "fsdp2"],
)
def test_no_model_stays_gathered_while_its_ema_is_swapped_in_or_out(layout, averaged_gan, tmp_path):
    settings, alone = averaged_gan
    run = train(*settings, *layout, "fsdp.strategy=grad_op", f"output_dir={tmp_path}")
    for key in ("loss", "validation_loss"):
        found, wanted = ([row[key] for row in each.metrics if key in row] for each in (run, alone))
        assert found == pytest.approx(wanted, rel=1e-5), key
    torch.testing.assert_close(run.weights, alone.weights, atol=2e-5, rtol=0)
    for name in ("step-00000002.png", "step-00000004.png"):
        found, wanted = (np.asarray(Image.open(each.folder / "samples" / name), int) for each in (run, alone))
        assert abs(found - wanted).max() <= 1


@pytest.mark.smoke
def test_flat_parameters_are_refused_for_a_unit_that_is_partly_frozen(quick):
    run = train(*quick, "fsdp.engine=fsdp1", "fsdp.use_orig_params=false", "models.unet.mode=lora", status=2)
    assert "The unit unet has both frozen and trained parameters" in run.output


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        wide("vae_gan", "bf16"),
        ("vae_gan", "fp16"),
        ("lora_and_ema", "bf16"),
        wide("controlnet", "bf16"),
        ("llava", "bf16"),
    ],
)
def test_half_precision(name, precision, case_of, start_of, settings):
    case = case_of(name)
    run = train(
        *settings_of(case, settings), f"precision={precision}", "precision.initial_scale=256", "fsdp.wrap_policy=whole"
    )
    assert run.losses == pytest.approx([row["loss"] for row in case.rows], rel=2e-2)
    assert_same_updates(run.weights, final_weights(case), start_of(name), 0.3)


def test_dreambooth_refuses_the_class_images_of_another_prompt(quick, tmp_path):
    job = "+experiment=dreambooth", *quick[1:], "task.instance_prompt=a", f"task.class_path={tmp_path / 'class'}"
    job = *job, "task.class_images=1", "sample.steps=1", "train.stop_at=1"
    train(*job, "task.class_prompt=dog", ranks=1)
    second = train(*job, "task.class_prompt=cat", f"output_dir={tmp_path / 'cat'}", ranks=1, status=2)
    assert "generated for another task.class_prompt" in second.output


@pytest.mark.wide
def test_dreambooth_with_every_memory_saving_at_once(quick, base, tmp_path):
    """It also generates the class images that are missing, across the ranks, and keeps those that are there."""
    own = (tiny.write_images(tmp_path / "class", 2) / "000.png").read_bytes()
    settings = ["+experiment=dreambooth", *quick[1:], "task.instance_prompt=big cat", "task.class_prompt=cat"]
    settings += [f"task.class_path={tmp_path / 'class'}", "task.class_images=7", "sample.steps=2"]
    settings += ["train.batch_size=32", "train.steps=2", "task.class_images=16"]
    saving = "precision=fp16", "precision.initial_scale=256", "fsdp.activation_checkpointing=true", "fsdp.offload=true"
    run = train(*settings, *saving, "train.micro_batch_size=1")
    assert "micro-batch 1 x 16 accumulation" in run.output
    made = [Image.open(file).tobytes() for file in (tmp_path / "class").glob("*.png")]
    assert len(made) == len(set(made)) == 16
    assert (tmp_path / "class" / "000.png").read_bytes() == own
    plain = train(*settings, f"output_dir={tmp_path / 'plain'}", ranks=1)
    assert "Generating" not in plain.output
    assert run.losses == pytest.approx(plain.losses, rel=3e-3)
    assert_same_updates(run.weights, plain.weights, exported_weights(base), 0.1)


@pytest.mark.parametrize(
    "name",
    wide_but(["sd_unet_te", "dpo", "llava", "clip", "vlm_chat"], sorted(set(choices("experiment")) - {"custom"})),
)
def test_runs_on_its_demo(name, tmp_path):
    short = ["train.steps=1", "train.batch_size=4", "sample.steps=1", "sample.per_prompt=1", "backend=cpu"]
    short += ["task.group_size=2"] * (name in ("nft", "grpo"))
    run = train(
        f"+experiment={name}", *short, *["task.class_images=2"] * (name == "dreambooth"), f"output_dir={tmp_path}"
    )
    assert "This is the demo" in run.output
    assert len(list(run.folder.glob("samples/*.png"))) == (0 if name == "grpo" else 2)
    scope = {}
    exec("\n".join(line.strip() for line in run.output.split("Load the model with:")[1].splitlines()), scope)
    assert {"pipe", "language_model", "clip", "vlm"} & scope.keys()
    assert str(experiments.BUNDLED) not in (run.folder / "export" / "README.md").read_text()
