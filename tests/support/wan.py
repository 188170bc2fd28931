"""A tiny random pipeline of each kind of Wan, clips for it, and its training with the stock pipeline as the model."""

import math
import random
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist
from types import SimpleNamespace

import av
import numpy as np
import torch
from diffusers import (
    AutoencoderKLWan,
    UniPCMultistepScheduler,
    WanImageToVideoPipeline,
    WanPipeline,
    WanTransformer3DModel,
)
from PIL import Image
from transformers import CLIPImageProcessorPil, CLIPVisionConfig, CLIPVisionModel, UMT5Config, UMT5EncoderModel

from benchmarks.miniature.video_recipe import make_tokenizer
from tests.support import reference, tiny

SIDE, FRAMES, FPS, SHIFT, BOUNDARY = 16, 9, 8, 3.0, 750
KINDS = ("t2v", "experts", "i2v", "i2v_experts", "5b", "5b_i2v")
"""Wan 2.1 and Wan 2.2 A14B, from text and from an image, and the 5B model from each."""


def pipeline(kind, **transformer):
    """The 5B model has 4 tokens in a latent frame of SIDE pixels, as the others have."""
    torch.manual_seed(0)
    sizes = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 1, 1], "num_res_blocks": 1, "temperal_downsample": [True, True]}
    sizes |= {"scale_factor_spatial": 4, "latents_mean": [0.1, -0.2, 0.0, 0.3], "latents_std": [0.5, 1.5, 1.0, 2.0]}
    if kind.startswith("5b"):
        sizes |= {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12}
        sizes |= {"scale_factor_spatial": 8}
    tokenizer = make_tokenizer(tiny.WORDS)
    layers = {"num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}
    text = UMT5Config(vocab_size=len(tokenizer), d_model=8, d_kv=4, d_ff=8, **layers)
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=SHIFT)
    parts = {"tokenizer": tokenizer, "text_encoder": UMT5EncoderModel(text), "scheduler": scheduler}
    parts["vae"] = AutoencoderKLWan(**sizes)

    shape = {"num_attention_heads": 6, "attention_head_dim": 6, "ffn_dim": 16, "num_layers": 2, "freq_dim": 8}
    shape |= {"text_dim": 8, "out_channels": 4, "in_channels": 12 if kind.startswith("i2v") else 4} | transformer
    if kind == "i2v":
        shape |= {"image_dim": 8, "added_kv_proj_dim": shape["num_attention_heads"] * shape["attention_head_dim"]}
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
        parts["image_encoder"] = CLIPVisionModel(CLIPVisionConfig(**vision, image_size=8, patch_size=4))
        parts["image_processor"] = CLIPImageProcessorPil(size=8, crop_size=8)
    parts["transformer"] = WanTransformer3DModel(**shape)
    if kind.endswith("experts"):
        parts |= {"transformer_2": WanTransformer3DModel(**shape), "boundary_ratio": BOUNDARY / 1000}
    stock = WanImageToVideoPipeline if kind.startswith("i2v") else WanPipeline
    return stock(**parts, expand_timesteps=kind.startswith("5b"))


def write_clips(folder, count, size=(SIDE, SIDE), frames=FRAMES):
    """Lossless. Returns their frames as (clip, frame, height, width, colour), and their captions."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(count)
    clips = rng.integers(0, 256, (count, frames, size[1], size[0], 3), dtype=np.uint8)
    captions = [" ".join(rng.choice(tiny.WORDS, 1 + index % 3)) for index in range(count)]
    for index, (clip, caption) in enumerate(zip(clips, captions, strict=True)):
        with av.open(folder / f"{index:03d}.mkv", "w") as file:
            stream = file.add_stream("ffv1", rate=FPS, width=size[0], height=size[1], pix_fmt="bgr0")
            for frame in clip:
                file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
            file.mux(stream.encode())
        (folder / f"{index:03d}.txt").write_text(caption)
    return clips, captions


@dataclass
class Model:
    kind: str
    folder: Path

    @classmethod
    def saved(cls, kind, folder, **transformer):
        pipeline(kind, **transformer).save_pretrained(folder)
        return cls(kind, folder)

    @property
    def tokens(self):
        return 512 if self.kind == "i2v" else 7

    @property
    def side(self):
        return 2 * SIDE if self.kind.startswith("5b") else SIDE

    @property
    def denoisers(self):
        return ["transformer", "transformer_2"] if self.kind.endswith("experts") else ["transformer"]

    def settings(self, shared):
        """From the fixture `settings`. Add `data.path`."""
        kept = [each for each in shared if not each.startswith(("pipeline", "models", "data.path", "data.resolution"))]
        own = ["pipeline=wan", f"pipeline.path={self.folder}", f"pipeline.t5_tokens={self.tokens}"]
        own += [f"data.resolution={self.side}", f"data.frames={FRAMES}", f"data.fps={FPS}"]
        own += ["pipeline.image_to_video=true"] * (self.kind == "5b_i2v")
        rates = [f"models.{name}.lr=1e-3" for name in (*self.denoisers, "text_encoder")]
        return [*kept, *own, *rates, "train.steps=4", "train.batch_size=3"]

    def load(self, folder=None, trained=()):
        stock = WanImageToVideoPipeline if "i2v" in self.kind else WanPipeline
        return reference.load(folder or self.folder, trained, stock)

    def arguments(self, clip):
        """For the stock pipeline, to make a clip like this one."""
        frames, height, width, _ = clip.shape
        start = {"image": Image.fromarray(clip[0])} if "i2v" in self.kind else {}
        return {"num_frames": frames, "height": height, "width": width, "max_sequence_length": self.tokens, **start}


class _Predicted(Exception):
    pass


def stock_prediction(pipe, caption, noisy, timestep, arguments):
    """What the stock pipeline hands its scheduler at one timestep, with gradients."""

    def step(prediction, *_, **__):
        raise _Predicted(prediction)

    real, ignore = pipe.scheduler, lambda *_, **__: None
    one = {"timesteps": timestep[None], "sigmas": timestep[None] / 1000, "order": 1, "config": real.config}
    vars(pipe)["scheduler"] = SimpleNamespace(**one, step=step, set_timesteps=ignore, set_begin_index=ignore)
    try:
        type(pipe).__call__.__wrapped__(pipe, prompt=caption, latents=noisy[None], guidance_scale=1.0, **arguments)
    except _Predicted as predicted:
        return predicted.args[0][0]
    finally:
        vars(pipe)["scheduler"] = real


def quantile_of(timestep):
    """In the logit-normal distribution, under the shift."""
    if timestep in (0, 1000):
        return timestep / 1000
    return NormalDist().cdf(math.log(timestep / (1000 - timestep) / SHIFT))


def sigma_at(position, low=0, high=1000):
    gauss, normal = NormalDist(), reference.normal([position], "timestep", ()).item()
    quantile = quantile_of(low) + (quantile_of(high) - quantile_of(low)) * gauss.cdf(normal)
    return 1 / (1 + math.exp(-gauss.inv_cdf(quantile)) / SHIFT)


def latents_of(pipe, clip, position):
    posterior = pipe.vae.encode(torch.tensor(clip).permute(3, 0, 1, 2)[None] / 127.5 - 1).latent_dist
    sampled = (posterior.mean + posterior.std * reference.normal([position], "latent", posterior.mean.shape[1:]))[0]
    mean, std = (torch.tensor(pipe.vae.config[key]).view(-1, 1, 1, 1) for key in ("latents_mean", "latents_std"))
    return (sampled - mean) / std


def squared_errors(model, pipe, clip, caption, position, timesteps=(0, 1000)):
    latents, sigma = latents_of(pipe, clip, position), sigma_at(position, *timesteps)
    noise = reference.normal([position], "noise", latents.shape)[0]
    noisy, timestep = torch.lerp(latents, noise, sigma), torch.tensor(1000 * sigma)
    error = stock_prediction(pipe, caption, noisy, timestep, model.arguments(clip)) - (noise - latents)
    return error[:, 1:] ** 2 if model.kind == "5b_i2v" else error**2


RANGES = {"transformer": (BOUNDARY, 1000), "transformer_2": (0, BOUNDARY)}


def expert_of(step, trained):
    """As docs/internals.md specifies it. Steps count from 1."""
    experts = [name for name in RANGES if name in trained]
    place = (random.Random(reference.seed_of(0, "turns")).random() + step * (1 + 5**0.5) / 2) % 1
    return experts[0] if place <= 1 - quantile_of(BOUNDARY) else experts[-1]


def fit(model, clips, captions, trained, steps=4, pipe=None):
    """The run of `Model.settings`."""
    pipe, shared = pipe or model.load(trained=trained), [name for name in trained if name not in RANGES]
    turn = SimpleNamespace(timesteps=(0, 1000))

    def updated(step):
        if len(model.denoisers) == 1:
            return trained
        expert = expert_of(step + 1, trained if trained != shared else RANGES)
        turn.timesteps = RANGES[expert]
        return [name for name in trained if name == expert or name in shared]

    def loss(positions, indices):
        rows = zip(positions, indices, strict=True)
        errors = [squared_errors(model, pipe, clips[i], captions[i], at, turn.timesteps).mean() for at, i in rows]
        return torch.stack(errors).mean()

    rates, batches = dict.fromkeys(trained, 1e-3), reference.batches(len(clips), 3, steps)
    return reference.Result(reference.fit(reference.modules_of(pipe), rates, [(updated, loss)], batches), pipe)
