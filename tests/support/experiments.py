"""Each experiment's settings for the tiny models, beside the same training in plain PyTorch."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from diffusers import ControlNetModel
from diffusers.training_utils import EMAModel
from safetensors.torch import load_model
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import trainer
from tests.support import reference, tiny
from tests.support.compare import assert_close, assert_follows, assert_metrics
from tests.support.reference import RATES, Result, batches, fit, modules_of, seeded
from trainer.tasks import networks

STEPS = 6
BUNDLED = Path(trainer.__file__).parent / "demo"


@dataclass
class Case:
    settings: list
    rows: list
    pipe: object = None
    """What the exported pipeline must equal."""
    added: dict = field(default_factory=dict)
    """By name: a model that must be exported, and how to load it."""

    def check(self, run, tolerance=1e-5):
        assert_metrics(run, self.rows, tolerance)
        if self.pipe:
            assert_follows(run, Result(self.rows, self.pipe), tolerance=tolerance)
        for name, (model, load) in self.added.items():
            assert_close(load(run.folder / "export" / name), model, 2 * tolerance)


def loader(build):
    def load(folder):
        load_model(model := build(), folder / "model.safetensors")
        return model

    return load


def vae(base, images, scratch):
    result = reference.train(base, images, trained=("vae",), steps=STEPS, loss=reference.vae_loss)
    return Case(["+experiment=vae", "task.kl_weight=1e-3"], result.rows, result.pipe)


def sd_vae_te(base, images, scratch):
    result = reference.train(base, images, trained=("text_encoder", "vae"), steps=STEPS)
    return Case(["+experiment=sd_vae_te", "fsdp.min_params=3000"], result.rows, result.pipe)


def dreambooth(base, images, scratch):
    """Three images of the subject are shown twice an epoch, to match six of the class."""
    folders = [tiny.write_images(scratch / name, count) for name, count in (("subject", 3), ("class", 6))]
    pixels = torch.cat([reference.read_folder(folder)[0] for folder in folders])
    for caption in scratch.glob("*/*.txt"):
        caption.unlink()
    steps = []
    for epoch in range(STEPS // 2):
        random = np.random.RandomState(reference.seed_of(0, "epoch", epoch) % 2**32)
        order = random.permutation([*random.permutation(3).tolist() * 2, *range(3, 9)]).tolist()
        steps += [([12 * epoch + start + at for at in range(6)], order[start : start + 6]) for start in (0, 6)]
    names = ("unet", "text_encoder")
    pipe = reference.load(base, names)

    def loss(positions, indices):
        captions = ["big cat" if index < 3 else "cat" for index in indices]
        weights = torch.tensor([2 if index < 3 else 2 * 0.5 for index in indices])
        return reference.diffusion_loss(pipe, pixels[indices], captions, positions, weights=weights)

    settings = ["+experiment=dreambooth", f"data.path={folders[0]}", f"task.class_path={folders[1]}"]
    settings += [
        "task.instance_prompt=big cat",
        "task.class_prompt=cat",
        "task.class_images=6",
        "task.prior_weight=0.5",
    ]
    return Case(settings, fit(modules_of(pipe), {name: RATES[name] for name in names}, [(names, loss)], steps), pipe)


def controlnet(base, images, scratch):
    pipe = reference.load(base, ["text_encoder"])
    net = seeded(
        "controlnet", lambda: ControlNetModel.from_unet(pipe.unet, conditioning_embedding_out_channels=(16, 32))
    )
    pixels, captions = reference.read_folder(images)
    conditions = (reference.read_folder(tiny.write_images(scratch, 14))[0] + 1) / 2

    def loss(positions, indices):
        def denoise(noisy, timesteps, texts):
            text = pipe.encode_prompt(texts, "cpu", 1, False)[0]
            down, middle = net(noisy, timesteps, text, conditions[indices], return_dict=False)
            return pipe.unet(
                noisy, timesteps, text, down_block_additional_residuals=down, mid_block_additional_residual=middle
            ).sample

        return reference.diffusion_loss(
            pipe, pixels[indices], [captions[i] for i in indices], positions, denoise=denoise
        )

    rates = {"controlnet": 1e-3, "text_encoder": RATES["text_encoder"]}
    rows = fit(modules_of(pipe) | {"controlnet": net}, rates, [(rates, loss)], batches(13, 6, STEPS))
    settings = ["+experiment=controlnet", f"data.conditioning_path={scratch}", "models.controlnet.lr=1e-3"]
    return Case(
        [*settings, "roles.text_encoders=train"], rows, pipe, {"controlnet": (net, ControlNetModel.from_pretrained)}
    )


def vae_gan(base, images, scratch):
    def build():
        return networks.patch_discriminator(4, 2)

    pipe, critic = reference.load(base, ["vae"]), seeded("discriminator", build)
    pixels = reference.read_folder(images)[0]

    def fool(positions, indices):
        return reference.vae_loss(
            pipe, pixels[indices], [], positions, judge=lambda loss, made: loss - 0.5 * critic(made).mean()
        )

    def tell_apart(positions, indices):
        def hinge(_, made):
            return ((1 - critic(pixels[indices])).relu().mean() + (1 + critic(made.detach())).relu().mean()) / 2

        return reference.vae_loss(pipe, pixels[indices], [], positions, judge=hinge)

    models, rates = {"vae": pipe.vae, "discriminator": critic}, {"vae": RATES["vae"], "discriminator": 1e-3}
    rows = fit(
        models, rates, [(["vae"], fool), (["discriminator"], tell_apart)], batches(13, 6, STEPS), betas=(0.5, 0.9)
    )
    settings = ["+experiment=vae_gan", "task.kl_weight=1e-3", "task.adversarial_weight=0.5"]
    settings += [f"models.discriminator.{setting}" for setting in ("lr=1e-3", "args.width=4", "args.layers=2")]
    return Case(settings, rows, pipe, {"discriminator": (critic, loader(build))})


def lora_and_ema(base, images, scratch):
    """A LoRA on the text encoder, under activation checkpointing, beside a whole UNet with an average."""
    pipe = reference.load(base, ["unet"])
    reference.add_lora("text_encoder", pipe.text_encoder, ["q_proj", "v_proj"], 2, 6)
    average = EMAModel(pipe.unet.parameters(), decay=0.25)
    pixels, captions = reference.read_folder(images)

    def loss(positions, indices):
        return reference.diffusion_loss(pipe, pixels[indices], [captions[i] for i in indices], positions)

    rates = {"unet": RATES["unet"], "text_encoder": 1e-2}
    rows = fit(
        modules_of(pipe),
        rates,
        [(rates, loss)],
        batches(13, 6, STEPS),
        after_step=lambda: average.step(pipe.unet.parameters()),
    )
    average.copy_to(pipe.unet.parameters())
    pipe.fuse_lora(components=["text_encoder"])
    pipe.unload_lora_weights()
    settings = ["mode=lora", "lr=1e-2", "lora.rank=2", "lora.alpha=6", "lora.targets=[q_proj,v_proj]"]
    settings = [f"models.text_encoder.{setting}" for setting in (*settings, "activation_checkpointing=true")]
    return Case(["+experiment=sd_unet_te", *settings, "models.unet.ema=0.25", "export.merge_lora=true"], rows, pipe)


def llava(base, images, scratch):
    """Captions differ in length, so the mean over tokens is not the mean over samples."""
    shutil.copytree(images, scratch / "data")
    for index, file in enumerate(sorted(scratch.glob("data/*.txt"))):
        file.write_text("a red circle a blue"[: 1 + 4 * (index % 5)].strip())
    pixels, captions = reference.read_folder(scratch / "data")
    tokenizer = AutoTokenizer.from_pretrained(BUNDLED / "language_model")
    builders = {
        "projector": lambda: nn.Sequential(nn.Linear(48, 48), nn.GELU(), nn.Linear(48, 48)),
        "encoder": lambda: networks.transformer_encoder(48),
    }
    vision = AutoModel.from_pretrained(BUNDLED / "vision_tower")
    language = AutoModelForCausalLM.from_pretrained(BUNDLED / "language_model")
    models = {name: seeded(name, build) for name, build in builders.items()} | {"language_model": language}

    def loss(positions, indices):
        image = models["encoder"](models["projector"](vision(pixels[indices]).last_hidden_state))
        rows = [tokenizer(captions[index], return_tensors="pt").input_ids[0, 1:] for index in indices]
        labels = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
        inputs = torch.cat([image, language.get_input_embeddings()(labels.clamp(min=0))], 1)
        return language(inputs_embeds=inputs, labels=nn.functional.pad(labels, (image.shape[1], 0), value=-100)).loss

    rows = fit(models, dict.fromkeys(models, 1e-3), [(list(models), loss)], batches(13, 6, STEPS))
    added = {name: (models[name], loader(build)) for name, build in builders.items()}
    added["language_model"] = language, AutoModelForCausalLM.from_pretrained
    settings = ["+experiment=llava", "pipeline=vlm", f"data.path={scratch / 'data'}", "task.max_tokens=12"]
    settings += [f"models.{name}.path={BUNDLED / name}" for name in ("vision_tower", "language_model")]
    return Case([*settings, *(f"models.{name}.lr=1e-3" for name in models)], rows, None, added)


def settings_of(case, shared):
    """The shared settings that apply to the case's pipeline, then its own."""
    foreign = ("+experiment", "pipeline", "models") if "+experiment=llava" in case.settings else ("+experiment",)
    return [*(setting for setting in shared if not setting.startswith(foreign)), f"train.steps={STEPS}", *case.settings]


CASES = {case.__name__: case for case in (vae, sd_vae_te, dreambooth, controlnet, vae_gan, lora_and_ema, llava)}
