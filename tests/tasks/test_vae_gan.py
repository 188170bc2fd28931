"""The adaptive weight and the perceptual loss, against the same training in plain PyTorch."""

import pytest
import torch
from torch import nn
from torch.nn.functional import l1_loss, mse_loss, normalize
from transformers import Dinov2Config, Dinov2Model

from tests.support import reference
from tests.support.compare import assert_follows
from tests.support.marks import wide
from tests.support.ranks import train
from trainer.tasks import networks

STEPS = 4
MEAN, STD = (torch.tensor(values)[:, None, None] for values in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))


class Comparer(nn.Module):
    """Called as LPIPS is."""

    def __init__(self):
        super().__init__()
        self.features = nn.Conv2d(3, 4, 3)

    def forward(self, first, second):
        return (self.features(first).tanh() - self.features(second).tanh()).square().mean((1, 2, 3), keepdim=True)


def comparer(folder):
    model = reference.seeded("perceptual", Comparer)
    return f"_target_: {__name__}.Comparer", lambda made, real: model(made, real).mean()


def backbone(folder):
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    (model := reference.seeded("backbone", lambda: Dinov2Model(Dinov2Config(**sizes))).eval()).save_pretrained(folder)

    def distance(*pair):
        made, real = (
            model(((images + 1) / 2 - MEAN) / STD, output_hidden_states=True).hidden_states for images in pair
        )
        gaps = [(normalize(a, dim=-1) - normalize(b, dim=-1)).square().sum(-1) for a, b in zip(made, real, strict=True)]
        return torch.stack(gaps).mean()

    return f"path: {folder}", distance


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "layout"),
    [(comparer, []), wide(backbone, ["train.micro_batch_size=1", "fsdp.activation_checkpointing=true"])],
)
def test_adaptive_weight_and_perceptual_loss(make, layout, settings, base, images, tmp_path):
    described, distance = make(tmp_path / "perceptual")
    pipe, pixels = reference.load(base, ["vae"]), reference.read_folder(images)[0]
    critic = reference.seeded("discriminator", lambda: networks.patch_discriminator(4, 2))

    def fool(positions, indices):
        def judge(loss, made):
            perceptual, adversarial = 0.7 * distance(made, pixels[indices]), -critic(made).mean()
            fidelity = l1_loss(made, pixels[indices]) + mse_loss(made, pixels[indices]) + perceptual
            first, second = (
                torch.autograd.grad(term, pipe.vae.decoder.conv_out.weight, retain_graph=True)[0].norm()
                for term in (fidelity, adversarial)
            )
            return loss + perceptual + 0.5 * first / (second + 1e-4) * adversarial

        return reference.vae_loss(pipe, pixels[indices], [], positions, judge=judge)

    def tell_apart(positions, indices):
        def hinge(_, made):
            return ((1 - critic(pixels[indices])).relu().mean() + (1 + critic(made.detach())).relu().mean()) / 2

        return reference.vae_loss(pipe, pixels[indices], [], positions, judge=hinge)

    models, rates = {"vae": pipe.vae, "discriminator": critic}, {"vae": reference.RATES["vae"], "discriminator": 1e-3}
    phases = [(["vae"], fool), (["discriminator"], tell_apart)]
    rows = reference.fit(models, rates, phases, reference.batches(13, 6, STEPS), betas=(0.5, 0.9))
    own = ["+experiment=vae_gan", "task.kl_weight=1e-3", "task.adversarial_weight=0.5", "task.adaptive_weight=true"]
    own += ["task.perceptual_weight=0.7", f"+models.perceptual={{{described}}}", f"train.steps={STEPS}"]
    own += [f"models.discriminator.{setting}" for setting in ("lr=1e-3", "args.width=4", "args.layers=2")]
    run = train(*(setting for setting in settings if not setting.startswith("+experiment")), *own, *layout)
    assert_follows(run, reference.Result(rows, pipe), tolerance=3e-5)
