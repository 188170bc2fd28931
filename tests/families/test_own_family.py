"""A family from outside the package, and the tasks that take it."""

from dataclasses import dataclass, replace
from typing import ClassVar

import pytest
import torch

import trainer
from tests.support import reference
from tests.support.compare import assert_follows
from tests.support.on_host import PlainModels
from tests.support.ranks import config_of, train
from trainer.families.base import open_pipeline
from trainer.families.sdxl import Sdxl
from trainer.families.stable_diffusion import StableDiffusion
from trainer.training.assembly import set_up_task


class Mirroring(trainer.Codec):
    def encode(self, models, batch):
        return super().encode(models, {"pixels": -batch["pixels"]})

    def scale(self, unscaled):
        return 1.8 * unscaled


class FromScratch(trainer.LatentDiffusion):
    """Each of its parts changes the loss."""

    stock_class, denoiser, text_encoders = "StableDiffusionPipeline", "unet", ("text_encoder",)
    stock_lora_models, traits, codec_class = ("unet",), StableDiffusion.traits, Mirroring

    def encode_text(self, model, encoder, ids):
        return {"hidden": model(ids)[0]}

    def join_prompts(self, encoded, batch):
        return {"text": 3 * encoded["text_encoder"]["hidden"]}

    def call_denoiser(self, model, noisy, timesteps, prompts):
        return -model(noisy, timesteps, prompts["text"]).sample


def its_loss(pipe, pixels, captions, positions, **options):
    def denoise(noisy, timesteps, texts):
        return -pipe.unet(noisy, timesteps, 3 * pipe.encode_prompt(texts, "cpu", 1, False)[0]).sample

    pipe.vae.register_to_config(scaling_factor=1.8)
    return reference.diffusion_loss(pipe, -pixels, captions, positions, denoise=denoise)


def test_its_parts_take_effect(quick, expected):
    run = train(*quick, f"pipeline._target_={__name__}.FromScratch", "train.steps=4", ranks=1)
    assert_follows(run, expected(steps=4, loss=its_loss))


class WithoutMethods(StableDiffusion):
    traits: ClassVar = StableDiffusion.traits | {"vae": replace(StableDiffusion.traits["vae"], methods=())}


def test_its_vae_has_the_methods_of_its_codec_in_half_precision(quick, tmp_path):
    def losses(family):
        own = f"pipeline._target_={__name__}.{family}", f"output_dir={tmp_path / family}"
        return train(*quick, *own, "precision=bf16", "train.steps=1", ranks=1).losses

    assert losses("WithoutMethods") == losses("StableDiffusion")


@pytest.mark.parametrize("family", ["StableDiffusion", "FromScratch"])
@torch.no_grad()
def test_denoise_and_generate_call_the_named_model(family, base, settings):
    pipeline = open_pipeline(config_of(*settings, f"pipeline._target_={__name__}.{family}", "sample.steps=2"))
    pipe, critic = reference.load(base), reference.load(base).unet
    critic.conv_out.bias += 1
    both, swapped = PlainModels(pipe, critic=critic), PlainModels(pipe, unet=critic)
    batch = {key: value[None] for key, value in pipeline.prompt_encoder.inputs("cat").items()}
    inputs = torch.randn(1, 4, 4, 4), torch.tensor([500]), pipeline.prompt_encoder.encode(both, batch)
    for call, arguments in ((pipeline.denoise, inputs), (pipeline.generate, (["cat"], [0]))):
        assert torch.equal(call(both, *arguments, model="critic"), call(swapped, *arguments))
        assert not torch.equal(call(both, *arguments), call(swapped, *arguments))
    assert pipeline.noise_schedule.sampler_options((4, 4, 4), 2) == {}


@dataclass
class OnlySdxl(trainer.Task[Sdxl]):
    prepare = loss = None


def test_a_task_takes_only_its_family(settings):
    config = config_of("+experiment=vae", "pipeline=vlm_mini", "data.path=shapes:rings")
    with pytest.raises(trainer.InputError, match="needs a diffusion family, such as pipeline=sd15"):
        set_up_task(config, open_pipeline(config, with_weights=False))
    with pytest.raises(trainer.InputError, match=r"class Sdxl\. Its pipeline is a StableDiffusion"):
        OnlySdxl().setup(config := config_of(*settings), open_pipeline(config))
