"""Each family against its stock diffusers pipeline."""

import functools
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from tests.support import families, reference, tiny
from tests.support.compare import assert_close, assert_follows, difference
from tests.support.marks import wide, wide_but
from tests.support.ranks import command, sample, train

PROMPT = "big red owl"
SAMPLING = f"sample.prompts={PROMPT}", "sample.per_prompt=1", "sample.steps=3", "sample.guidance=4"


@dataclass
class Family:
    name: str
    folder: Path
    kind: type
    trained: list

    def settings(self, shared, lr):
        kept = [setting for setting in shared if not setting.startswith(("pipeline", "models"))]
        t5 = [f"pipeline.t5_tokens={families.T5_TOKENS}"] * (self.name in ("sd3", "flux"))
        rates = [f"models.{name}.lr={lr}" for name in self.trained]
        return [*kept, f"pipeline={self.name}", f"pipeline.path={self.folder}", *t5, *rates, "train.steps=3"]

    def load(self, folder=None, trained=()):
        return reference.load(folder or self.folder, trained, self.kind)

    def draw(self, pipe):
        options = {"max_sequence_length": families.T5_TOKENS} if self.name in ("sd3", "flux") else {}
        options |= {"height": tiny.SIDE, "width": tiny.SIDE, "num_inference_steps": 3, "guidance_scale": 4.0}
        return pipe(PROMPT, generator=torch.Generator().manual_seed(0), **options).images[0]


def saved(name, pipe, folder):
    pipe.save_pretrained(folder)
    return Family(name, folder, type(pipe), [name for name in reference.modules_of(pipe) if name != "vae"])


@pytest.fixture(scope="module")
def family_of(tmp_path_factory):
    @functools.cache
    def make(name):
        torch.manual_seed(0)
        return saved(name, families.FAMILIES[name][0](), tmp_path_factory.mktemp(name))

    return make


def fit(family, images, trained):
    pipe, (pixels, captions) = family.load(trained=trained), reference.read_folder(images)

    def loss(positions, indices):
        return families.FAMILIES[family.name][1](pipe, pixels[indices], [captions[i] for i in indices], positions)

    steps = reference.batches(13, 6, 3)
    return reference.Result(
        reference.fit(reference.modules_of(pipe), dict.fromkeys(trained, 1e-3), [(trained, loss)], steps), pipe
    )


@pytest.mark.parametrize("name", ["sdxl", "sd3", "flux"])
def test_training_and_sampling_equal_the_stock_pipeline(name, family_of, settings, images):
    """SDXL's first text encoder has a last layer that gets no gradient, and T5 has tied embeddings."""
    family = family_of(name)
    settings = family.settings(settings, 1e-3)
    train(*settings, "train.stop_at=2", "fsdp.activation_checkpointing=true")
    run = train(*settings, "fsdp.wrap_policy=size", "fsdp.min_params=2000")
    assert_follows(run, fit(family, images, family.trained))
    [image] = sample(run, *SAMPLING, ranks=1)
    assert difference(image, family.draw(family.load(run.folder / "export"))) <= 1
    assert difference(image, family.draw(family.load())) > 1


@pytest.mark.wide
def test_flux_with_a_real_t5_that_is_cached(settings, images, tmp_path):
    family = saved("flux", families.flux(real_t5=True), tmp_path / "model")
    run = train(*family.settings(settings, 1e-3), "models.text_encoder_2.mode=frozen", "data.cache=true")
    assert_follows(run, fit(family, images, ["text_encoder", "transformer"]))


@pytest.mark.parametrize("name", wide_but(["sd15", "flux"], families.FAMILIES))
def test_lora_exports_give_the_trained_output(name, family_of, settings, tmp_path):
    family = family_of(name)
    alphas = [f"models.{model}.lora.{setting}" for model in family.trained for setting in ("rank=2", "alpha=8")]
    run = train(
        *family.settings(settings, 5e-2),
        "roles.denoiser=lora",
        "roles.text_encoders=lora",
        *alphas,
        "fsdp.wrap_policy=whole",
    )
    [image] = sample(run, *SAMPLING, ranks=1)
    pipe = family.load()
    assert difference(image, family.draw(pipe)) > 1
    pipe.load_lora_weights(run.folder / "export")
    for folder in (run.folder / "export").glob("*_lora"):
        PeftModel.from_pretrained(getattr(pipe, folder.name.removesuffix("_lora")), folder)
    assert difference(image, family.draw(pipe)) <= 1
    assert not (run.folder / "export" / "vae").exists()
    command("export", run.folder, "export.merge_lora=true", "-o", tmp_path / "merged")
    assert difference(image, family.draw(family.load(tmp_path / "merged"))) <= 1


def test_an_earlier_lora_is_trained_on(quick, tmp_path):
    settings = *quick, "models.text_encoder.mode=frozen", "models.unet.mode=lora", "train.steps=2"
    first = train(*settings, "models.unet.lr=1e-2", f"output_dir={tmp_path / 'first'}", ranks=1).folder / "export"
    settings = *settings, f"models.unet.path={first}", "models.unet.lr=1e-12"
    assert "Set models.unet.lora.rank=16" in train(*settings, "models.unet.lora.rank=4", status=2, ranks=1).output
    second = train(*settings, "models.unet.lora.alpha=32").folder / "export"
    before, after = (load_file(folder / "pytorch_lora_weights.safetensors") for folder in (first, second))
    torch.testing.assert_close(after, {key: value / (2 if "lora_B" in key else 1) for key, value in before.items()})


def sd21():
    pipe = tiny.tiny_pipeline(prediction="v_prediction")
    pipe.text_encoder.config.hidden_act = "gelu"
    return pipe


@pytest.mark.parametrize("name", ["sd15", "sd21", wide("sdxl")])
def test_single_file_out_and_in(name, family_of, settings, tmp_path):
    family = saved(name, sd21(), tmp_path / "model") if name == "sd21" else family_of(name)
    settings = [*family.settings(settings, 1e-3), "fsdp.wrap_policy=whole", "train.steps=1"]
    first = train(*settings, "export.single_file=true", ranks=1).folder / "export"
    file = (first / "single_file.safetensors").rename(tmp_path / "model.safetensors")
    from_file = family.kind.from_single_file(str(file), config=str(family.folder))
    for model, wanted in reference.modules_of(family.load(first)).items():
        assert_close(getattr(from_file, model), wanted, 0)
    source = f"pipeline.path={file}", f"pipeline.config_path={family.folder}"
    second = train(
        *settings, *source, *(f"models.{m}.lr=1e-12" for m in family.trained), f"output_dir={tmp_path / 'second'}"
    )
    for model, wanted in reference.modules_of(family.load(second.folder / "export")).items():
        assert_close(getattr(from_file, model), wanted, 1e-9)
    assert (
        f"Use pipeline={'sdxl' if name == 'sdxl' else 'sd15'}"
        in train(*family_of("flux").settings(settings, 1), *source, status=2, ranks=1).output
    )


def test_wrong_family_names_the_right_one(family_of, settings):
    assert "Use pipeline=sd3" in train(*settings, f"pipeline.path={family_of('sd3').folder}", status=2).output


@pytest.mark.smoke
def test_flux_timestep_is_not_rounded_to_bf16(family_of, settings, tmp_path):
    probe = functools.partial(record_timesteps, tmp_path / "seen.pt")
    train(*family_of("flux").settings(settings, 1e-3), "precision=bf16", "train.steps=1", ranks=1, prepare=probe)
    seen = torch.load(tmp_path / "seen.pt")
    assert not torch.equal(seen.float(), seen.bfloat16().float())


def record_timesteps(file, rank):
    def hook(module, arguments):
        if type(module).__name__ == "Timesteps" and not file.exists():
            torch.save(arguments[0], file)

    torch.nn.modules.module.register_module_forward_pre_hook(hook)
