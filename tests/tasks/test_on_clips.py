"""Each job on a video model: against plain PyTorch, or refused with its reason."""

import functools
import re

import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from PIL import Image
from torch.nn.functional import avg_pool2d

from tests.support import papers, reference, wan, wan_tasks
from tests.support.compare import assert_follows
from tests.support.marks import wide
from tests.support.ranks import config_of, train
from tests.tasks.test_denoiser_jobs import assert_matches, opened
from trainer.data.samples import to_samples
from trainer.errors import InputError
from trainer.families.base import open_pipeline
from trainer.tasks.scorers import open_scorer
from trainer.training.assembly import set_up_task

REWARDS = "[tests.support.wan_tasks.brightness,tests.support.wan_tasks.change]"


class Wan(papers.Flow):
    def __init__(self, pipe, name="transformer", timesteps=(0, 1000)):
        self.pipe, self.name, self.timesteps = pipe, name, timesteps

    def latents(self, clips, positions):
        return torch.stack([wan.latents_of(self.pipe, *row) for row in zip(clips, positions, strict=True)])

    def predict(self, model, noisy, timesteps, captions):
        return model(noisy, timesteps, self.pipe.encode_prompt(captions, None, False, max_sequence_length=7)[0]).sample

    def draw(self, positions, name="timestep", *limits):
        return super().draw(positions, name, *limits or self.timesteps)

    def grid(self, steps):
        scheduler = FlowMatchEulerDiscreteScheduler(shift=wan.SHIFT)
        scheduler.set_timesteps(steps)
        return scheduler.timesteps


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return functools.cache(lambda kind: wan.Model.saved(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture
def clips(tmp_path):
    return wan.write_clips(tmp_path / "clips", 5)


@pytest.fixture
def settings_of(model_of, clips, settings, tmp_path):
    def make(job, kind="t2v"):
        kept = [each for each in model_of(kind).settings(settings) if not each.startswith("+experiment")]
        return [f"+experiment={job}", *kept, f"data.path={tmp_path / 'clips'}"]

    return make


@pytest.mark.parametrize(("job", "kind"), [("dmd2", "t2v"), ("lcm", "t2v"), ("dpo", "experts"), wide("dpo", "t2v")])
def test_follows_its_paper(job, kind, model_of, clips, settings_of, tmp_path, monkeypatch):
    monkeypatch.setattr(papers, "SHAPE", (4, 3, 4, 4))
    family, options = Wan(model_of(kind).load()), {}
    own = {
        "dmd2": ["task.steps=2", "task.student_every=2", "task.guidance=3", "models.critic.lr=1e-3"],
        "lcm": ["task.guidance=3", "task.huber_c=0.1", "models.target.ema=0.6"],
        "dpo": ["task.beta=20", f"data.rejected_path={tmp_path / 'rejected'}"],
    }[job]
    if job == "dpo":
        options["rejected"] = wan.write_clips(tmp_path / "rejected", 6)[0]
    if kind == "experts":
        family = Wan(family.pipe, "transformer_2", wan.RANGES["transformer_2"])
        own.append("models.transformer.mode=frozen")
    run = train(*settings_of(job, kind), *own, "fsdp.wrap_policy=whole")
    assert_matches(run, getattr(papers, job)(family, *clips, reference.batches(5, 3, 4), **options), family)
    if job != "dpo":
        assert opened(run).scheduler.config.shift == wan.SHIFT


def test_nft_learns_from_prompts_alone_and_alike_on_one_and_two_ranks(settings_of, tmp_path):
    (tmp_path / "prompts.txt").write_text("red cat\nbig owl\n")
    own = f"data.path={tmp_path / 'prompts.txt'}", f"task.rewards={REWARDS}", "task.group_size=2", "task.steps=2"
    settings = *settings_of("nft"), *own, "train.batch_size=4", "train.steps=2", "fsdp.wrap_policy=whole"
    alone, shared = train(*settings, f"output_dir={tmp_path / 'alone'}", ranks=1), train(*settings)
    assert shared.losses == pytest.approx(alone.losses, rel=1e-4)
    assert all(row["metric/reward/change"] > 0 and row["grad_norm"] > 0 for row in shared.metrics)


def test_a_scorer_of_images_gives_the_mean_over_the_frames(settings_of):
    pipeline = open_pipeline(config_of(*settings_of("video")))
    videos = to_samples(torch.rand(2, 3, 5, 8, 8, generator=torch.Generator().manual_seed(0)) * 2 - 1)
    found = open_scorer("key", "tests.support.wan_tasks.brightness", pipeline)(None, videos, ["", ""]).values
    assert found.tolist() == pytest.approx([sum(wan_tasks.brightness(each.frames, [])) / 5 for each in videos])


def test_a_mask_weighs_every_frame(model_of, clips, settings_of, tmp_path):
    mask = torch.zeros(1, wan.SIDE, wan.SIDE)
    mask[:, 2:9, 5:] = 1
    (tmp_path / "masks").mkdir()
    for index in range(5):
        Image.fromarray((255 * mask[0]).byte().numpy()).save(tmp_path / f"masks/{index:03d}.png")
    run = train(*settings_of("video"), f"data.mask_path={tmp_path / 'masks'}", ranks=1)
    unmasked = wan.squared_errors
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(wan, "squared_errors", lambda *arguments: unmasked(*arguments) * avg_pool2d(mask, 4))
        assert_follows(run, wan.fit(model_of("t2v"), *clips, ["transformer"]))


@pytest.mark.parametrize("kind", ["t2v", wide("5b")])
def test_the_vae_trains_through_its_chunks_when_it_is_sharded(kind, model_of, settings_of, tmp_path):
    """FSDP copies the lists that a block is given, and this VAE's blocks pass frames on in them."""
    model = model_of(kind)
    clips, _ = wan.write_clips(tmp_path / "own", 5, (model.side,) * 2)
    own = "models.vae.lr=1e-3", "task.kl_weight=1e-3", "fsdp.small_params=0", "fsdp.unit_params=0", "train.steps=2"
    run = train(*settings_of("vae", kind), *own, f"data.path={tmp_path / 'own'}", "sample.every=2")
    pipe, pixels = model.load(trained=["vae"]), torch.tensor(clips).permute(0, 4, 1, 2, 3) / 127.5 - 1

    def loss(positions, indices):
        posterior = pipe.vae.encode(pixels[indices]).latent_dist
        noise = reference.normal(positions, "latent", posterior.mean.shape[1:])
        error = pipe.vae.decode(posterior.mean + posterior.std * noise).sample - pixels[indices]
        return (error.abs() + error**2).mean() + 1e-3 * posterior.kl().sum() / len(indices)

    rows = reference.fit({"vae": pipe.vae}, {"vae": 1e-3}, [(["vae"], loss)], reference.batches(5, 3, 2))
    assert_follows(run, reference.Result(rows, pipe), tolerance=3e-5)
    assert (run.folder / "samples/step-00000002.mp4").is_file()


@pytest.mark.parametrize(
    ("job", "kind", "changes", "message"),
    [
        ("lcm", "experts", [], "divides them between two experts"),
        ("dmd2", "experts", [], "divides them between two experts"),
        ("nft", "5b_i2v", [f"task.rewards={REWARDS}", "train.batch_size=8"], "is given the first"),
        ("dpo", "experts", [], "Train the experts in two runs"),
        ("dmd2_gan", "t2v", [], "cannot take clips"),
        ("vae_gan", "t2v", [], "judges still images"),
        ("dreambooth", "t2v", ["task.instance_prompt=sks", "task.class_prompt=cat"], "makes still images"),
    ],
)
def test_is_refused_with_its_reason(job, kind, changes, message, settings_of):
    config = config_of(*settings_of(job, kind), *changes)
    with pytest.raises(InputError, match=re.escape(message)):
        set_up_task(config, open_pipeline(config))
