"""Tasks and families that were written against version 0.1, which knew no codec, prompt encoder or noise schedule."""

from dataclasses import dataclass

import pytest
import torch
from diffusers import DDPMScheduler

import trainer
from tests.support import reference
from tests.support.compare import assert_follows
from tests.support.on_host import PlainModels
from tests.support.ranks import config_of, train
from trainer.families.base import open_pipeline
from trainer.families.latent_diffusion import LatentDiffusion
from trainer.families.listed import ListedModels
from trainer.families.sdxl import Sdxl
from trainer.families.stable_diffusion import StableDiffusion
from trainer.tasks.autoencoder import Autoencoder
from trainer.tasks.diffusion import Diffusion
from trainer.training.assembly import set_up_task


class Overriding(StableDiffusion):
    """Each override changes the loss."""

    def encode_images(self, models, batch):
        return super().encode_images(models, batch | {"pixels": -batch["pixels"]})

    def scale_latents(self, unscaled):
        return 2 * super().scale_latents(unscaled)

    def prompt_inputs(self, caption):
        return super().prompt_inputs(f"big {caption}")

    def encode_text(self, model, encoder, ids):
        return {"hidden": 3 * super().encode_text(model, encoder, ids)["hidden"]}

    def draw_noise_level(self, draws, shape, min_snr_gamma):
        return super().draw_noise_level(draws, shape, min_snr_gamma) | {"loss_weight": torch.tensor(0.5)}

    def denoise(self, models, noisy, timesteps, prompts):
        return -super().denoise(models, noisy, timesteps, prompts)

    def schedule_options(self, shape):
        return super().schedule_options(shape) | {"device": "cpu"}


class FromScratch(LatentDiffusion):
    """The same family, with nothing inherited from a built-in one."""

    stock_class, denoiser, text_encoders = "StableDiffusionPipeline", "unet", ("text_encoder",)
    stock_lora_models, traits = ("unet",), StableDiffusion.traits

    def encode_images(self, models, batch):
        return super().encode_images(models, {"pixels": -batch["pixels"]})

    def scale_latents(self, unscaled):
        return 1.8 * unscaled

    def prompt_inputs(self, caption):
        return {"text_encoder/ids": self.tokenizers["text_encoder"](f"big {caption}")}

    def encode_text(self, model, encoder, ids):
        return {"hidden": model(ids)[0]}

    def join_prompts(self, encoded, batch):
        return {"text": 3 * encoded["text_encoder"]["hidden"]}

    def draw_noise_level(self, draws, shape, min_snr_gamma):
        timestep = draws.below("timestep", 1000)
        alpha = DDPMScheduler.from_config(self.scheduler.config).alphas_cumprod[timestep]
        mixes = {"input_mix": torch.stack([alpha, 1 - alpha]).sqrt(), "target_mix": torch.tensor([0.0, 1.0])}
        return {"timestep": torch.tensor(timestep), "loss_weight": torch.tensor(0.5), **mixes}

    def denoise(self, models, noisy, timesteps, prompts):
        return -models["unet"](noisy, timesteps, prompts["text"]).sample


@dataclass
class OldTask(Diffusion):
    def prepare(self, example, draws):
        shape = self.pipeline.latent_shape(*example.size)
        noises = {"latent_noise": draws.normal("latent", shape), "noise": draws.normal("noise", shape)}
        inputs = self.pipeline.image_inputs(example) | self.pipeline.prompt_inputs(example.caption)
        return noises | inputs | self.pipeline.draw_noise_level(draws, shape, None)

    def loss(self, models, batch, phase):
        mean, deviation = self.pipeline.encode_images(models, batch).values()
        latents = self.pipeline.scale_latents(mean + deviation * batch["latent_noise"])
        signal, noise = batch["input_mix"][..., None, None, None].unbind(1)
        prompts = self.pipeline.encode_prompts(models, batch)
        made = self.pipeline.denoise(models, signal * latents + noise * batch["noise"], batch["timestep"], prompts)
        return batch["loss_weight"] * ((made - batch["noise"]) ** 2).mean((1, 2, 3))


def overridden_loss(pipe, pixels, captions, positions, **options):
    def denoise(noisy, timesteps, texts):
        return -pipe.unet(noisy, timesteps, 3 * pipe.encode_prompt(texts, "cpu", 1, False)[0]).sample

    pipe.vae.register_to_config(scaling_factor=1.8)
    captions = [f"big {caption}" for caption in captions]
    return reference.diffusion_loss(pipe, -pixels, captions, positions, weights=0.5, denoise=denoise)


@pytest.mark.parametrize(("family", "task"), [("Overriding", None), ("FromScratch", None), ("Overriding", "OldTask")])
def test_overrides_take_effect(family, task, quick, expected):
    quick += [f"task._target_={__name__}.{task}"] if task else []
    run = train(*quick, f"pipeline._target_={__name__}.{family}", "train.steps=4", ranks=1)
    assert_follows(run, expected(steps=4, loss=overridden_loss))


@pytest.mark.parametrize("family", ["StableDiffusion", "Overriding", "FromScratch"])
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
    wanted = {"device": "cpu"} if family == "Overriding" else {}
    assert pipeline.noise_schedule.sampler_options((4, 4, 4), 2) == pipeline.schedule_options((4, 4, 4)) == wanted


class Lookalike(ListedModels):
    def latent_shape(self, width, height):
        return 7, height, width

    def encode_images(self, models, batch):
        return batch


@dataclass
class OnlySdxl(trainer.Task[Sdxl]):
    prepare = loss = None


def test_a_task_takes_only_its_family(settings):
    def set_up(*more):
        config = config_of(*more)
        return set_up_task(config, open_pipeline(config, with_weights=False))

    with pytest.raises(trainer.InputError, match="needs a diffusion family, such as pipeline=sd15"):
        set_up("+experiment=vae", "pipeline=vlm_mini", "data.path=shapes:rings")
    with pytest.raises(trainer.InputError, match=r"class Sdxl\. Its pipeline is a StableDiffusion"):
        OnlySdxl().setup(config := config_of(*settings), open_pipeline(config))
    config = config_of("+experiment=vae", "pipeline=vlm_mini", "data.path=shapes:rings")
    config.models = {}
    (task := Autoencoder()).setup(config, Lookalike(config))
    assert task.pipeline.codec.latent_shape(2, 3) == (7, 3, 2)
