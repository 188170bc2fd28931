"""DiffusionNFT and GRPO in plain PyTorch, from their papers: whole copies, one process, and one sample at a time."""

import copy
import json
import math
import os
from pathlib import Path

import numpy as np
import torch
from torch import nn

from tests.support import families, papers, reference
from tests.support.reference import normal, uniform

GROUP, BATCH, STEPS = 3, 6, 4
CALLS = "REWARD_CALLS"
"""The environment variable that names a file, where the reward functions list what they are given."""


def grouped_batches(count):
    """Each of `count` examples fills `GROUP` positions."""
    return [
        ([GROUP * at + row for at in positions for row in range(GROUP)], np.repeat(indices, GROUP).tolist())
        for positions, indices in reference.batches(count, BATCH // GROUP, STEPS)
    ]


def rollout_seed(position, seed=0):
    return int(uniform([position], "rollout", seed)[0] * 2**53)


def advantages_of(rewards):
    groups = np.reshape(rewards, (-1, GROUP))
    centred = groups - groups.mean(1, keepdims=True)
    return torch.tensor(centred / (groups.std(1, ddof=1, keepdims=True) + 1e-4)).flatten().float()


def _record(values):
    if CALLS in os.environ:
        with Path(os.environ[CALLS]).open("a") as file:
            file.writelines(json.dumps(value) + "\n" for value in values)


def fitted(name, model, loss, steps, rewards, **options):
    rows = reference.fit({name: model}, {name: papers.RATE}, [([name], loss)], steps, **options)
    return [row | {"metric/reward": float(np.mean(own))} for row, own in zip(rows, rewards, strict=True)]


# Images


def redness(images, prompts):
    _record(prompts)
    return [np.asarray(image)[..., 0].mean() / len(prompt) for image, prompt in zip(images, prompts, strict=True)]


class Contrast(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.tensor([10.0, 20.0, 30.0]))

    def forward(self, pixels):
        return pixels.std((2, 3)) @ self.weights


def nft(family, captions, *, lora=False):
    """Two guided sampler steps, two noise levels an image, beta 0.5, advantages cut off at 1, and an EMA of 0.6."""
    pipe, rewards = family.pipe, []
    frozen, tuned = copy.deepcopy(getattr(pipe, family.name)), papers.role(family, family.name, lora=lora)
    old = copy.deepcopy(tuned)

    def draw(position, text, output_type):
        options = {"max_sequence_length": families.T5_TOKENS} if family.name == "transformer" else {}
        options |= {"num_inference_steps": 2, "guidance_scale": papers.GUIDANCE, "output_type": output_type}
        setattr(pipe, family.name, old)
        [made] = pipe(text, generator=torch.Generator().manual_seed(rollout_seed(position)), **options).images
        setattr(pipe, family.name, tuned)
        return made

    def reward(position, text):
        image = draw(position, text, "pil")
        pixels = torch.tensor(np.asarray(image)).permute(2, 0, 1) / 127.5 - 1
        return redness([image], [text])[0] - 0.5 * Contrast()(pixels[None]).item()

    def loss(positions, indices):
        texts, total = [captions[index] for index in indices], 0
        clean = torch.stack([draw(*each, "latent") for each in zip(positions, texts, strict=True)])
        rewards.append(list(map(reward, positions, texts)))
        optimality = 0.5 + 0.5 * advantages_of(rewards[-1]).clamp(-1, 1)
        for level, noise in enumerate(normal(positions, "noise", (2, *papers.SHAPE)).unbind(1)):
            timesteps = family.draw(positions, f"{level}/timestep")
            noisy = family.add_noise(clean, noise, timesteps)
            with torch.no_grad():
                before, at_start = (family.predict(model, noisy, timesteps, texts) for model in (old, frozen))
            now = family.predict(tuned, noisy, timesteps, texts)
            for share, prediction in (optimality, 0.5 * before + 0.5 * now), (1 - optimality, 1.5 * before - 0.5 * now):
                error = family.clean(prediction, noisy, timesteps) - clean
                weighted = error.square() / error.detach().abs().mean((1, 2, 3), keepdim=True)
                total = total + (share * weighted.mean((1, 2, 3))).mean() / 0.5
            total = total + 30 * (now - at_start).square().mean()
        return total / 2

    def follow():
        for kept, new in zip(old.parameters(), tuned.parameters(), strict=True):
            kept.data.lerp_(new.data, 0.4)

    return fitted(family.name, tuned, loss, grouped_batches(len(captions)), rewards, after_step=follow)


# Text

NEW_TOKENS, TEMPERATURE, KL_WEIGHT = 6, 0.8, 0.5
END_IDS = list(range(440, 556))
"""A fifth of the vocabulary, so that completions differ in length."""


def closeness(completions, length):
    _record(completions)
    return [-abs(len(text) - wanted) for text, wanted in zip(completions, length, strict=True)]


def draw_token(logits, generator):
    """By the Gumbel-max trick: one of 24 blocks of 24 tokens, and then a token of that block."""
    for_blocks, for_tokens = -torch.rand(2, 24, generator=generator, dtype=torch.float64).log().neg().log()
    blocks = torch.cat([logits.softmax(0), torch.zeros(24 * 24 - len(logits))]).view(24, 24)
    block = (blocks.sum(1).log() + for_blocks).argmax()
    return int(24 * block + (blocks[block].log() + for_tokens).argmax())


@torch.no_grad()
def complete(model, prompt, seed):
    generator, written = torch.Generator().manual_seed(seed), []
    while len(written) < NEW_TOKENS and not set(written) & set(END_IDS):
        written.append(draw_token(model(torch.tensor([prompt + written])).logits[0, -1] / TEMPERATURE, generator))
    return written


@torch.no_grad()
def rollout(model, tokenizer, judge, row, seed):
    """The prompt's tokens, the completion's, and the reward. `judge` is a classifier and its tokenizer."""
    messages = [{"role": "user", "content": row["prompt"]}] if isinstance(row["prompt"], str) else row["prompt"]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    written = complete(model, prompt, seed)
    text = tokenizer.decode(written, skip_special_tokens=True)
    no, yes = judge[0](**judge[1]([messages[-1]["content"]], [text], return_tensors="pt")).logits[0].tolist()
    return prompt, written, closeness([text], [row["length"]])[0] + 2 * (yes - no)


def grpo(model, tokenizer, judge, rows, *, lora=False):
    frozen, rewards = copy.deepcopy(model), []
    if lora:
        reference.add_lora("language_model", model, ["q_proj", "v_proj"], 2, 2)

    def likelihoods(model, prompt, written):
        logits = model(torch.tensor([prompt + written])).logits[0, len(prompt) - 1 : -1] / TEMPERATURE
        return logits.softmax(1)[range(len(written)), written]

    def loss(positions, indices):
        seeds = map(rollout_seed, positions)
        made = [rollout(model, tokenizer, judge, rows[index], seed) for index, seed in zip(indices, seeds, strict=True)]
        rewards.append([reward for _, _, reward in made])
        by_token = []
        for (prompt, written, _), advantage in zip(made, advantages_of(rewards[-1]), strict=True):
            now = likelihoods(model, prompt, written)
            ratio, to_reference = now / now.detach(), likelihoods(frozen, prompt, written).detach() / now
            gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            by_token.append(KL_WEIGHT * (to_reference - to_reference.log() - 1) - gain)
        return torch.cat(by_token).mean()

    return fitted("language_model", model, loss, grouped_batches(len(rows)), rewards)


def broken(completions, kind):
    return {"nan": [math.nan] * len(completions), "one": 1.0, "none": [None] * len(completions)}[kind[0]]
