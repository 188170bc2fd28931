"""What a finished run gives back, and the `export` and `sample` commands."""

import json
import shutil
from dataclasses import dataclass

import pytest
import torch
from diffusers import StableDiffusionPipeline
from PIL import Image
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import reference, tiny, toys
from tests.support.compare import assert_follows, assert_identical, difference
from tests.support.ranks import command, exported_weights, train
from trainer.errors import TRUST_CODE

PROMPTS = ["red cat", "big, [odd] owl"]


@pytest.fixture(scope="module")
def finished(shared_settings, tmp_path_factory):
    sampling = "sample.every=5", "sample.steps=3", "sample.per_prompt=1", f"sample.prompts={json.dumps(PROMPTS)}"
    folder = tmp_path_factory.mktemp("finished") / "run (1), é"
    return train(*shared_settings, *sampling, "checkpoint.every=5", f"output_dir={folder}")


def stock_image(folder, prompt, seed):
    pipe = StableDiffusionPipeline.from_pretrained(folder)
    return pipe(prompt, num_inference_steps=3, generator=torch.Generator().manual_seed(seed)).images[0]


def test_stock_pipeline_draws_what_the_sharded_models_draw(finished, base, tmp_path, forked_ranks):
    command("sample", finished.folder, *PROMPTS, "red owl", "devices=2", "-o", tmp_path)
    for seed, prompt in enumerate([*PROMPTS, "red owl"]):
        sharded = Image.open(tmp_path / "step-00000010-1" / f"{seed:03d}.png")
        assert difference(sharded, stock_image(finished.folder / "export", prompt, seed)) <= 1
        assert difference(sharded, stock_image(base, prompt, seed)) > 1


def test_run_folder(finished):
    assert sorted(path.name for path in (finished.folder / "samples").iterdir()) == [
        f"step-{step:08d}.png" for step in (0, 5, 10)
    ]
    keys = {"step", "loss", "grad_norm", "step_seconds", "samples_per_second", "peak_memory_bytes", "data_seconds"}
    keys |= {f"{metric}/{model}" for metric in ("lr", "grad_norm") for model in ("unet", "text_encoder")}
    assert all(row.keys() >= keys for row in finished.metrics)
    board = EventAccumulator(str(finished.folder / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("loss")] == pytest.approx(finished.losses)
    assert len(board.Images("samples")) == 3
    assert "Checkpoint 10 is committed" in (finished.folder / "train.log").read_text()


def test_console_shows_the_plan_once_and_ends_with_how_to_load(finished):
    assert finished.output.count("largest unit") == 1
    assert "arning" not in finished.output
    scope = {}
    exec("\n".join(line.strip() for line in finished.output.splitlines()[-2:]), scope)
    assert isinstance(scope["pipe"], StableDiffusionPipeline)


def test_export_of_an_earlier_step_in_shards_and_another_dtype(finished, quick, tmp_path):
    command(
        "export", finished.folder, "--step=5", "--dtype=bf16", "export.shard_megabytes=0.005", "-o", tmp_path / "out"
    )
    assert len(list((tmp_path / "out" / "unet").glob("*.safetensors"))) > 2
    train(*quick, "train.stop_at=5")
    command("export", tmp_path / "run")
    found = StableDiffusionPipeline.from_pretrained(tmp_path / "out", dtype=torch.bfloat16)
    wanted = StableDiffusionPipeline.from_pretrained(tmp_path / "run" / "export", dtype=torch.bfloat16)
    for name in reference.RATES:
        torch.testing.assert_close(getattr(found, name).state_dict(), getattr(wanted, name).state_dict())
    assert {weight.dtype for weight in exported_weights(tmp_path / "out").values()} == {torch.bfloat16}


def test_export_refuses_what_it_cannot_do(finished, tmp_path, capsys):
    (tmp_path / "mine.txt").write_text("kept")
    for arguments, words in [
        ([finished.folder, "-o", tmp_path], "is not an export"),
        ([finished.folder, "--step=7"], "Its steps are: 5, 10"),
        ([tmp_path], "not a run folder"),
        ([finished.folder, "train.steps=3"], "does not take 'train.steps'"),
    ]:
        command("export", *arguments, status=2)
        assert words in capsys.readouterr().err
    assert [file.name for file in tmp_path.iterdir()] == ["mine.txt"]


def test_half_precision_variant_in_several_files(quick, images, tmp_path):
    """The files hold fp16, and fp16 training still has fp32 weights to unscale into."""
    pipe = tiny.tiny_pipeline().to(torch.float16)
    pipe.save_pretrained(tmp_path / "variant", variant="fp16", max_shard_size="8KB")
    pipe.save_pretrained(tmp_path / "plain")
    assert len(list((tmp_path / "variant" / "unet").glob("*fp16*.safetensors"))) > 1
    settings = *quick, f"pipeline.path={tmp_path / 'variant'}", "train.steps=3"
    assert_follows(train(*settings), reference.train(tmp_path / "plain", images, steps=3))

    run = train(*settings, "precision=fp16", "precision.initial_scale=256", f"output_dir={tmp_path / 'half'}")
    assert not any(row["skipped"] for row in run.metrics)
    dtypes = {(key.split(".")[0], weight.dtype) for key, weight in run.weights.items()}
    assert dtypes == {("unet", torch.float32), ("text_encoder", torch.float32), ("vae", torch.float16)}
    pipe = StableDiffusionPipeline.from_pretrained(run.folder / "export")
    assert pipe("cat", num_inference_steps=2).images[0].size == (tiny.SIDE, tiny.SIDE)


class Growing(torch.nn.Linear):
    """Its buffer has another shape in the checkpoint than in the base."""

    def __init__(self, value):
        super().__init__(3, 3)
        self.value = float(value)
        self.register_buffer("history", torch.zeros(0))

    def forward(self, points):
        self.history = torch.cat([self.history, torch.tensor([self.value, -torch.inf])])
        return super().forward(points)


def test_a_grown_buffer_may_hold_a_mask_and_no_nan_or_overflow(toy, tmp_path, capsys):
    def run(value, **options):
        model = f"+models.grows={{_target_: {__name__}.Growing, args: {{value: '{value}'}}}}"
        own = f"task._target_={__name__}.CallsGrowing", "train.steps=1", f"output_dir={tmp_path / value}"
        return train(*toy, model, *own, ranks=1, **options)

    large = run("1000000")
    assert large.weights["grows.history"].tolist() == [1e6, -torch.inf]
    command("export", large.folder, TRUST_CODE, "--dtype=fp16", status=1)
    assert "grows.history overflows float16" in capsys.readouterr().err
    assert "grows.history is not finite" in run("nan", status=1).output


@dataclass
class CallsGrowing(toys.Regression):
    def loss(self, models, batch, phase):
        return super().loss(models, {"points": models["grows"](batch["points"])}, phase)


def rename_tensors(file, rename):
    save_file({rename(key): value for key, value in load_file(file).items()}, file, metadata={"format": "pt"})


def test_files_with_the_names_of_stable_diffusion_1_5(quick, base, expected, tmp_path):
    """Its VAE has the old attention names, and its text encoder has a prefix and position ids."""
    model = shutil.copytree(base, tmp_path / "model")

    def old_attention(key):
        for new, old in [("to_q", "query"), ("to_k", "key"), ("to_v", "value"), ("to_out.0", "proj_attn")]:
            key = key.replace(f".{new}.", f".{old}.")
        return key

    rename_tensors(model / "vae" / "diffusion_pytorch_model.safetensors", old_attention)
    text = model / "text_encoder" / "model.safetensors"
    save_file(load_file(text) | {"embeddings.position_ids": torch.arange(10)[None]}, text)
    rename_tensors(text, lambda key: "text_model." + key.removeprefix("text_model."))
    run = train(*quick, f"pipeline.path={model}", "models.vae.mode=train", "train.steps=3")
    assert_follows(run, expected(trained=tuple(reference.RATES), steps=3))
    assert run.weights.keys() == exported_weights(model).keys()


@pytest.mark.smoke
def test_one_component_can_be_replaced(quick, tmp_path):
    tiny.tiny_pipeline(seed=1).vae.save_pretrained(tmp_path / "other" / "vae")
    run = train(*quick, f"models.vae.path={tmp_path / 'other' / 'vae'}", "train.steps=1")
    wanted = exported_weights(tmp_path / "other")
    assert_identical({key: run.weights[key] for key in wanted}, wanted)
