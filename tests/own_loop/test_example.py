"""The example, and diffusers' text-to-image loop, with the stock classes."""

import difflib
import math
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel
from diffusers.optimization import get_scheduler
from diffusers.training_utils import EMAModel, compute_snr
from torch.utils.data import DataLoader
from transformers import CLIPTextModel, CLIPTokenizer

import trainer
from tests.own_loop.scripts import Plain, assert_same, joined, outcome, sharded
from tests.support.ranks import run_function

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_loop"
MINIATURE = Path(trainer.__file__).parent / "demo" / "pipeline"
STEPS = 6  # the fourth has one row


def run_script(name, *arguments):
    sys.argv = [name, *map(str, arguments)]
    runpy.run_path(str(EXAMPLE / name), run_name="__main__")


def run_example(name, ranks, model, output, steps):
    printed = run_function(run_script, ranks, name, model, output, steps).output
    unet = UNet2DConditionModel.from_pretrained(output / "unet")
    assert unet.config._class_name == "UNet2DConditionModel"
    text_encoder = CLIPTextModel.from_pretrained(output / "text_encoder")
    assert text_encoder.config.architectures == ["CLIPTextModel"]
    losses = torch.tensor([float(loss) for loss in re.findall(r"step \d+: loss (\S+)", printed)])
    return {"losses": losses, "weights": unet.state_dict() | text_encoder.state_dict()}


def test_the_example_changes_at_most_ten_lines():
    plain, changed = ((EXAMPLE / name).read_text().splitlines() for name in ("plain.py", "sharded.py"))
    plain, changed = list(filter(None, plain)), list(filter(None, changed))
    hunks = [hunk for hunk in difflib.SequenceMatcher(None, plain, changed).get_opcodes() if hunk[0] != "equal"]
    assert 0 < sum(max(end - start, new_end - new_start) for _, start, end, new_start, new_end in hunks) <= 10


def test_the_example_matches_its_plain_script_across_resumes_on_other_counts(base, tmp_path):
    expected = run_example("plain.py", None, base, tmp_path / "plain", STEPS)
    assert len(expected["losses"]) == STEPS
    found = run_example("sharded.py", None, base, tmp_path / "sharded", 1)
    found = joined(found, run_example("sharded.py", 3, base, tmp_path / "sharded", 5))
    assert_same(joined(found, run_example("sharded.py", 2, base, tmp_path / "sharded", STEPS)), expected)


@pytest.mark.wide
@pytest.mark.parametrize("ranks", [None, 2, 3])
def test_the_example_matches_its_plain_script(ranks, tmp_path):
    expected = run_example("plain.py", None, MINIATURE, tmp_path / "plain", STEPS)
    assert_same(run_example("sharded.py", ranks, MINIATURE, tmp_path / "sharded", STEPS), expected)


def text_to_image(start, base, folder=None, steps=5, **options):
    """The steps of diffusers' train_text_to_image.py: accumulation, min-SNR weights, a noise offset and an EMA.

    The data set holds the random numbers, since those of a global generator depend on the layout.
    """
    torch.manual_seed(0)
    tokenizer, noising = CLIPTokenizer.from_pretrained(base / "tokenizer"), DDPMScheduler()
    models = {
        "unet": UNet2DConditionModel.from_pretrained(base / "unet").train(),
        "text_encoder": CLIPTextModel.from_pretrained(base / "text_encoder").requires_grad_(False),
        "vae": AutoencoderKL.from_pretrained(base / "vae").requires_grad_(False),
    }
    unet, text_encoder, vae = models.values()
    unet.enable_gradient_checkpointing()
    loop = start(models, **options)
    ema = EMAModel(unet.parameters(), decay=0.9)
    optimizer = torch.optim.AdamW(unet.parameters(), 1e-3, eps=1e-4)
    schedule = get_scheduler("cosine", optimizer, num_warmup_steps=1, num_training_steps=8)
    shape = vae.encode(torch.zeros(1, 3, 16, 16)).latent_dist.mean.shape[1:]
    dataset = [
        {"pixels": torch.rand(3, 16, 16), "text": f"{index} cats", "timestep": torch.randint(1000, ())}
        | {"latent": torch.randn(shape), "noise": torch.randn(shape) + 0.1 * torch.randn(shape[0], 1, 1)}
        for index in range(14)
    ]

    def collate(samples):
        tokens = tokenizer(
            [sample["text"] for sample in samples], padding="max_length", truncation=True, return_tensors="pt"
        )
        return {key: torch.stack([each[key] for each in samples]) for key in samples[0] if key != "text"} | dict(tokens)

    loader = loop.loader(DataLoader(dataset, batch_size=4, shuffle=True, collate_fn=collate))
    state, losses = {"optimizer": optimizer, "schedule": schedule, "loader": loader, "ema": ema}, []
    if folder:
        loop.load(folder, **state)
    while schedule.last_epoch < steps:
        for batch in loader:
            posterior, timesteps = vae.encode(batch["pixels"].to(vae.dtype)).latent_dist, batch["timestep"]
            latents = (posterior.mean + posterior.std * batch["latent"]) * vae.config.scaling_factor
            text = text_encoder(batch["input_ids"], return_dict=False)[0]
            prediction = unet(noising.add_noise(latents, batch["noise"], timesteps), timesteps, text, return_dict=False)
            snr = compute_snr(noising, timesteps)
            errors = (prediction[0].float() - batch["noise"]).square().mean((1, 2, 3))
            loss = (errors * snr.clamp(max=5.0) / snr).mean()
            loop.backward(loss / 2)
            losses.append(loop.mean(loss))
            if len(losses) % 2 == 0:
                loop.step(optimizer, max_grad_norm=1.0)
                schedule.step()
                ema.step(unet.parameters())
                if schedule.last_epoch == steps:
                    break
    if folder:
        loop.save(folder, **state)
    ema.copy_to(unet.parameters())
    return outcome(loop, models, losses)


@pytest.mark.parametrize(("before", "after"), [(3, 1), pytest.param(1, 2, marks=pytest.mark.wide), (2, 3)])
def test_the_text_to_image_loop_of_diffusers(before, after, base, tmp_path):
    expected = text_to_image(Plain, base, steps=4)
    assert all(map(math.isfinite, expected["losses"]))
    first = sharded(text_to_image, before, base, tmp_path, 3)
    assert_same(joined(first, sharded(text_to_image, after, base, tmp_path, 4)), expected)
