"""Each kind of Wan against its stock pipeline."""

import base64
import functools
import io
import re

import av
import numpy as np
import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, UniPCMultistepScheduler
from PIL import Image

from tests.support import reference, tiny, wan
from tests.support.compare import assert_close, assert_follows, assert_metrics, difference
from tests.support.marks import wide, wide_but
from tests.support.ranks import command, config_of, run_job, sample, train
from trainer.cli.job import Job
from trainer.data.samples import Video
from trainer.errors import InputError
from trainer.families.base import open_pipeline
from trainer.families.wan import WanSchedule
from trainer.seeding import Draws
from trainer.sharding.composite import Composite
from trainer.tasks.base import whose_turn
from trainer.training.assembly import set_up_task

PROMPT = "big  red &amp; owl"
SAMPLING = f"sample.prompts=['{PROMPT}']", "sample.steps=4", "sample.guidance=4"


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return functools.cache(lambda kind: wan.Model.saved(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="module")
def data_of(tmp_path_factory):
    @functools.cache
    def make(side):
        folder = tmp_path_factory.mktemp("clips")
        return folder, *wan.write_clips(folder, 5, (side, side))

    return make


@pytest.fixture
def job(model_of, data_of, settings):
    def make(kind):
        model = model_of(kind)
        folder, clips, captions = data_of(model.side)
        return model, clips, captions, [*model.settings(settings), f"data.path={folder}"]

    return make


def keep_frames(file, rank):
    """An mp4 loses too much of a random model's noise to be compared."""
    encode = Video.as_mp4

    def as_mp4(video):
        np.save(file, np.stack(video.frames))  # the grid comes first
        return encode(video)

    Video.as_mp4 = as_mp4


def sampled(run, *settings, ranks=1):
    sample(run, *SAMPLING, *settings, ranks=ranks, prepare=functools.partial(keep_frames, run.folder / "frames.npy"))
    return np.load(run.folder / "frames.npy")


def drawn(model, pipe, clip, **options):
    options |= model.arguments(clip) | {"num_inference_steps": 4, "guidance_scale": 4.0}
    return (pipe(prompt=PROMPT, generator=torch.Generator().manual_seed(0), **options).frames[0] * 255).round()


@pytest.mark.parametrize("kind", wide_but(["experts", "i2v", "5b_i2v"], wan.KINDS))
def test_training_and_sampling_equal_the_stock_pipeline(kind, job):
    model, clips, captions, settings = job(kind)
    train(*settings, "train.stop_at=1", "fsdp.activation_checkpointing=true", "fsdp.small_params=0")
    run = train(*settings, "train.micro_batch_size=2", "data.cache=true", ranks=1)
    assert_follows(run, wan.fit(model, clips, captions, [*model.denoisers, "text_encoder"]))
    second = {"guidance_scale_2": 2.0} if len(model.denoisers) == 2 else {}
    frames = sampled(run, *["sample.guidance_2=2"] * len(second))
    assert difference(frames, drawn(model, model.load(run.folder / "export"), clips[0], **second)) <= 1
    assert difference(frames, drawn(model, model.load(), clips[0], **second)) > 1


@pytest.mark.parametrize("trained", [wide("transformer"), "transformer_2"])
def test_one_expert_trains_alone_and_its_videos_are_in_the_report(trained, job):
    model, clips, captions, settings = job("experts")
    frozen = [f"models.{name}.mode=frozen" for name in (*model.denoisers, "text_encoder") if name != trained]
    sampling = "sample.every=4", "sample.steps=2", "sample.size=[24,16]", "sample.frames=5"
    run = train(*settings, *frozen, *sampling, "data.cache=true")
    assert_follows(run, wan.fit(model, clips, captions, [trained]))
    videos = re.findall(r'<video [^>]*src="data:video/mp4;base64,([^"]+)"', (run.folder / "report.html").read_text())
    assert base64.b64decode(videos[0]) == (run.folder / "samples/step-00000004.mp4").read_bytes()
    with av.open(io.BytesIO(base64.b64decode(videos[1]))) as video:
        assert (len(list(video.decode(video=0))), video.streams.video[0].average_rate) == (5, wan.FPS)


def test_a_photograph_is_animated_with_no_caption_or_mask(job, tmp_path, forked_ranks, capfd):
    model, _, _, settings = job("i2v_experts")
    clips, _ = wan.write_clips(tmp_path / "masked", 2)
    for name in "000", "001":
        Image.new("L", (model.side,) * 2, 255).save(tmp_path / f"masked/{name}_mask.png")
    run = train(*settings, f"data.path={tmp_path / 'masked'}", "data.mask=files", "validation.fraction=0.5", ranks=1)
    assert f"max_sequence_length={model.tokens})" in run.output
    (tmp_path / "photo").mkdir()
    for frame in clips[0][3], clips[1][3], clips[0][3]:
        Image.fromarray(frame).save(tmp_path / "photo/a.png")
        command("sample", run.folder, "owl", "sample.steps=2", f"data.path={tmp_path / 'photo'}")
    first, other, again = (file.read_bytes() for file in sorted(run.folder.glob("samples/*/000.mp4")))
    assert first == again != other
    command("sample", run.folder, "owl", f"data.mask_path={tmp_path / 'photo'}", status=2)
    assert "only to the samples of an inpainting model" in capfd.readouterr().err


def count_calls(file, rank):
    def count(module, _):
        if type(module).__name__ == "WanTransformer3DModel":
            with file.open("a") as log:
                log.write("x")

    torch.nn.modules.module.register_module_forward_pre_hook(count)


def test_a_step_calls_one_expert_and_validation_weighs_both(job, tmp_path):
    model, _, _, settings = job("experts")
    clips, captions = wan.write_clips(tmp_path / "held_out", 1)
    calls = tmp_path / "calls"
    options = f"validation.path={tmp_path / 'held_out'}", "roles.text_encoders=frozen"
    run = train(*settings, *options, ranks=1, prepare=functools.partial(count_calls, calls))
    assert len(calls.read_text()) == 4 + 2
    assert all(("grad_norm/transformer" in row) != ("grad_norm/transformer_2" in row) for row in run.metrics)
    pipe, wanted = model.load(run.folder / "export"), 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reference, "normal", functools.partial(reference.normal, seed="validation"))
        for low, high in wan.RANGES.values():
            loss = wan.squared_errors(model, pipe, clips[0], captions[0], 0, (low, high)).mean().item()
            wanted += (wan.quantile_of(high) - wan.quantile_of(low)) * loss
    assert run.metrics[-1]["validation_loss"] == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize("limits", [(0, 1000), (300, 900)])
def test_the_timesteps_of_a_run_have_the_distribution_of_the_family(limits, job):
    *_, settings = job("experts")
    config = config_of(*settings, f"task.min_timestep={limits[0]}", f"task.max_timestep={limits[1]}")
    task = set_up_task(config, open_pipeline(config))
    schedules, phases, timesteps = task.pipeline.expert_schedules(task.training_schedule()), task.phases(), []
    for step in range(1, 2001):
        expert = whose_turn(phases, 0, step).name
        timesteps.append(schedules[expert].draw(Draws(0, step), ())["timestep"].item())
        assert wan.RANGES[expert][0] <= timesteps[-1] < wan.RANGES[expert][1]
    low, high = map(wan.quantile_of, limits)
    quantiles = (np.sort([wan.quantile_of(timestep) for timestep in timesteps]) - low) / (high - low)
    assert np.abs(quantiles - np.linspace(0, 1, 2000)).max() < 0.03  # Kolmogorov-Smirnov, at 5%


def test_the_shift_is_the_one_that_the_schedulers_class_uses():
    unipc = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)
    euler = FlowMatchEulerDiscreteScheduler.from_config(unipc.config, shift=8.0)
    assert [np.exp(WanSchedule(each).log_shift(())) for each in (unipc, euler)] == pytest.approx([3, 8])


def note_dtypes(file, rank):
    """Of the weights that both experts hold while one computes, and of one that the stock model keeps in fp32."""
    forward = Composite.forward

    def noting(root, *arguments):
        experts = [root.transformer, root.transformer_2]
        kept = experts[0].condition_embedder.time_embedder.linear_1.weight
        with file.open("a") as log:
            print(*sorted(str(each.proj_out.weight.dtype) for each in experts), kept.dtype, file=log)
        return forward(root, *arguments)

    Composite.forward = noting


def test_the_idle_expert_is_not_cast_and_sampling_keeps_what_is_fp32(job, tmp_path):
    *_, settings = job("experts")
    in_training, in_sampling = (functools.partial(note_dtypes, tmp_path / name) for name in ("training", "sampling"))
    run = train(*settings, "precision=bf16", ranks=1, prepare=in_training)
    assert set((tmp_path / "training").read_text().splitlines()) == {"torch.bfloat16 torch.float32 torch.float32"}
    sample(run, *SAMPLING, "fsdp.small_params=0", "fsdp.strategy=full", ranks=2, prepare=in_sampling)
    assert set((tmp_path / "sampling").read_text().splitlines()) == {"torch.bfloat16 torch.bfloat16 torch.float32"}


def test_frozen_experts_take_turns_too(job):
    model, clips, captions, settings = job("experts")
    run = train(*settings, "roles.denoiser=frozen", ranks=1)
    assert_follows(run, wan.fit(model, clips, captions, ["text_encoder"]))


def test_a_task_that_knows_no_experts_gets_each_row_from_its_own(job):
    model, clips, captions, settings = job("experts")
    run = train(*settings, "task._target_=tests.support.wan_tasks.Own", "roles.text_encoders=frozen")
    pipe = model.load(trained=model.denoisers)

    def loss(positions, indices):
        rows = zip(positions, indices, strict=True)
        errors = torch.stack([wan.squared_errors(model, pipe, clips[i], captions[i], at).mean() for at, i in rows])
        return errors.mean() + 0 * sum(p.sum() for name in model.denoisers for p in getattr(pipe, name).parameters())

    rates, steps = dict.fromkeys(model.denoisers, 1e-3), reference.batches(5, 3, 4)
    assert_metrics(run, reference.fit(reference.modules_of(pipe), rates, [(model.denoisers, loss)], steps))
    assert_close(model.load(run.folder / "export").transformer_2, pipe.transformer_2)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("t2v", ["data.frames=8"], "take 5 or 9 in place of 8"),
        ("t2v", ["sample.frames=2"], "sample.frames: Wan's clips have 4n"),
        ("t2v", ["sample.guidance_2=2"], "has one denoiser"),
        ("t2v", ["sample.size=[20,16]"], "multiples of 8"),
        ("t2v", ["pipeline.image_to_video=true"], "Only the 5B model does both"),
        ("t2v", ["models.transformer.mode=frozen", "roles.text_encoders=frozen"], "has no transformer_2"),
        ("t2v", ["models.vae.activation_checkpointing=true"], "cannot be recomputed"),
        ("i2v", ["pipeline.t5_tokens=7"], "must be 512"),
        ("experts", ["task.max_timestep=500"], "models.transformer.mode=frozen"),
    ],
)
def test_what_cannot_be_computed_is_refused(kind, changes, message, job):
    config = config_of(*job(kind)[-1], *changes)
    with pytest.raises(InputError, match=re.escape(message)):
        set_up_task(config, open_pipeline(config))


def test_a_family_of_still_images_refuses_frames(settings):
    with pytest.raises(InputError, match="makes still images"):
        open_pipeline(config_of(*settings, "data.frames=5"))
    config = config_of("+experiment=clip", "data.frames=5")
    with pytest.raises(InputError, match="trains on still images"):
        set_up_task(config, open_pipeline(config)).dataset()


def test_a_controlnet_refuses_a_size_for_its_samples():
    config = config_of("+experiment=controlnet", "sample.size=[48,32]")
    with pytest.raises(InputError, match="size of its conditioning image"):
        set_up_task(config, open_pipeline(config))


@pytest.mark.parametrize(
    ("layout", "tolerance"),
    [
        ("precision=bf16 fsdp.small_params=0", 0.02),
        wide("precision=bf16 fsdp.strategy=replicate", 0.02),
        wide("precision=bf16 precision.master=bf16", 0.02),
        wide("precision=fp16", 0.02),
        wide("fsdp.engine=fsdp1", 1e-5),
        wide("fsdp.offload=true", 1e-5),
        wide("fsdp.strategy=grad_op fsdp.prefetch=1 train.micro_batch_size=1", 1e-5),
    ],
)
def test_other_precisions_and_layouts(layout, tolerance, job):
    model, clips, captions, settings = job("experts")
    run = train(*settings, *layout.split(), "sample.every=4", "sample.steps=2", "precision.initial_scale=16")
    wanted = wan.fit(model, clips, captions, [*model.denoisers, "text_encoder"])
    assert run.losses == pytest.approx(wanted.losses, rel=tolerance)


@pytest.mark.parametrize("kind", wide_but(["5b_i2v"], ["5b_i2v", "i2v_experts", "t2v"]))
def test_images_and_clips_of_several_shapes_train_alike_with_and_without_a_cache(kind, job, tmp_path):
    model, _, _, settings = job(kind)
    wan.write_clips(tmp_path / "data/short", 2, (2 * model.side, model.side), frames=6)
    wan.write_clips(tmp_path / "data/long", 2, (model.side, model.side))
    tiny.write_images(tmp_path / "data/stills", 2, (model.side, model.side))
    settings += [f"data.path={tmp_path / 'data'}", "data.frames=[5,9]", "data.buckets=true", "sample.every=4"]
    settings += ["sample.steps=2", "roles.text_encoders=frozen"]
    plain = Job(config_of(*settings, f"output_dir={tmp_path / 'plain'}"), given=["models.image_encoder.dtype"])
    plain = run_job(plain, 1)
    assert "this pipeline has no image_encoder" in plain.output
    assert train(*settings, "data.cache=true").losses == pytest.approx(plain.losses, abs=1e-5)
