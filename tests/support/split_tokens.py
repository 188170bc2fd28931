"""A stock Wan transformer in a task of a user's own, for `+experiment=split_tokens`."""

import random
from dataclasses import dataclass

import torch
from diffusers import WanTransformer3DModel
from torch import nn
from torch.distributed import get_rank
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.support import reference
from trainer import Metric, Task
from trainer.data.loader import WEIGHT

CLIPS = torch.randn(7, 4, 7, 2, 4, generator=torch.Generator().manual_seed(0))
"""Of 14 tokens. Batches have 3, 3, 1 and 3 of them."""
HELD_OUT = -CLIPS[:5]


def wan(heads=2, dropout=0.0):
    """With CLIP's tokens in its cross-attention, as for Wan 2.1's image to video."""
    sizes = {"text_dim": 8, "freq_dim": 8, "ffn_dim": 8, "num_layers": 2, "rope_max_seq_len": 16}
    model = WanTransformer3DModel((1, 2, 2), heads, 6, 4, 4, image_dim=8, added_kv_proj_dim=6 * heads, **sizes)
    model.blocks[0].ffn.net[1].p = dropout
    return model


def text(norm=False):
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(4) if norm else nn.Tanh())


def denoise(models, clips, *, by_token=False):
    """`by_token` gives each token a timestep, as the 5B model has."""
    words = models["text"](clips[:, :, 0].flatten(2))
    timesteps = 100 * (clips[:, 0, :, 0, ::2].flatten(1) if by_token else clips[:, 0, 0, 0, 0]).detach().abs()
    return models["wan"](clips, timesteps, words.repeat(1, 128, 1), words[:, :3]).sample


def error(values):
    return (values.flatten(1) - 0.5).square().mean(1)


def plain_loss(models, clips, gather, total):
    return error(denoise(models, clips, by_token=True))


def awkward_loss(models, clips, gather, total):
    """The model reads its own output at another length. The loss reads a block, and the whole batch."""
    features = []
    if hasattr(models, "tap"):
        with models.tap("wan", "blocks.0") as tapped:
            first = denoise(models, clips)
        features.append(tapped["blocks.0"])
    else:
        with models["wan"].blocks[0].register_forward_hook(lambda *call: features.append(call[2])):
            first = denoise(models, clips)
    second = denoise(models, first[:, :, :5], by_token=True)
    places = torch.linspace(0, 1, 14)[:, None]
    own = error(second) + error(features[0] * places)
    return own * gather(own).square().sum() / total(clips.square().mean((1, 2, 3, 4)))


def penalty_loss(models, clips, gather, total):
    clips = clips.detach().requires_grad_()
    with sdpa_kernel(SDPBackend.MATH):
        own = error(denoise(models, clips))
    [gradient] = torch.autograd.grad(own.sum(), clips, create_graph=True)
    return own + 100 * gradient.flatten(1).square().sum(1)


LOSSES = {"plain": plain_loss, "awkward": awkward_loss, "penalty": penalty_loss}


@dataclass
class Clips(Task):
    kind: str = "plain"

    def dataset(self):
        return CLIPS

    def validation_dataset(self, path):
        return HELD_OUT

    def prepare(self, example, draws):
        return {"clips": example + (self.kind == "own noise") * random.Random(get_rank()).random()}

    def loss(self, models, batch, phase):
        if self.kind == "inner feature":
            with models.tap("wan", "blocks.0.attn2.to_k"):
                return error(denoise(models, batch["clips"]))
        if self.kind == "draws":
            loss = error(denoise(models, batch["clips"])) + torch.rand(()) + random.random()
            of_ranks = [None] * 3
            torch.distributed.all_gather_object(of_ranks, loss.tolist())
            return {"loss": loss, "kinds": Metric(len({str(own) for own in of_ranks}))}

        def total(rows):
            return models.total((rows * (batch[WEIGHT] > 0)).sum())

        return LOSSES.get(self.kind, plain_loss)(models, batch["clips"], models.gather, total)

    def validation_outputs(self, models, batch):
        return {"error": error(denoise(models, batch["clips"]))}

    def validation_metrics(self, outputs):
        return {"ranked": (outputs["error"] * torch.arange(len(outputs["error"]))).sum()}


def fit(kind, *, heads=2, norm=False):
    """In plain PyTorch. Returns the metrics and the models."""
    models = {"wan": reference.seeded("wan", lambda: wan(heads)), "text": reference.seeded("text", lambda: text(norm))}

    def loss(positions, indices):
        return LOSSES[kind](models, CLIPS[indices], lambda rows: rows, torch.sum).mean()

    rows = reference.fit(models, dict.fromkeys(models, 1e-2), [(list(models), loss)], reference.batches(7, 3, 4))
    return rows, models
