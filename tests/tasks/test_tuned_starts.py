"""A job's teacher, reference and class images come from the tuned model that it starts from, however that is given."""

import math
import shutil

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import CLIPImageProcessorPil, CLIPVisionConfig, CLIPVisionModel

from tests.support import loras, reference, tiny
from tests.support.compare import difference
from tests.support.marks import wide
from tests.support.ranks import command, config_of, sample, train
from trainer.data.images import to_images
from trainer.families.base import open_pipeline
from trainer.seeding import Draws, derive_seed
from trainer.training.assembly import set_up_task

LORA = "roles.denoiser=lora", "models.unet.lora.rank=2", "models.unet.lora.targets=[to_q,to_v]"
DMD2 = "task.steps=1", "task.student_every=1"


@pytest.fixture(scope="module")
def job(shared_settings, tmp_path_factory):
    rejected = tiny.write_images(tmp_path_factory.mktemp("rejected"), 14)
    kept = [setting for setting in shared_settings if not setting.startswith(("+experiment", "models", "schedule"))]

    def settings(name, *more):
        own = {"dpo": ["task.beta=50", f"data.rejected_path={rejected}"], "dmd2": DMD2}.get(name, [])
        folder = f"output_dir={tmp_path_factory.mktemp(name)}"
        usual = "fsdp.wrap_policy=whole", "models.unet.lr=1e-3", "train.steps=3"
        return [f"+experiment={name}", *kept, *usual, folder, *own, *more]

    return settings


@pytest.fixture(scope="module")
def tuned_lora(job):
    more = "roles.text_encoders=lora", "models.unet.lr=0.2", "models.text_encoder.lr=0.2", "train.steps=2"
    return train(*job("sd_unet_te", *LORA, *more), ranks=1).folder


@pytest.fixture(scope="module")
def tuned_whole(job):
    return train(*job("sd_unet_te", "models.unet.lr=2e-2", "models.text_encoder.lr=2e-2"), ranks=1).folder


@pytest.fixture(scope="module")
def merged(tuned_lora, base, tmp_path_factory):
    """By stock diffusers."""
    (pipe := reference.load(base)).load_lora_weights(tuned_lora / "export", weight_name=loras.DIFFUSERS)
    pipe.fuse_lora()
    pipe.unload_lora_weights()
    pipe.save_pretrained(folder := tmp_path_factory.mktemp("merged"))
    return folder


@pytest.fixture
def start(request, tmp_path):
    """The settings of each way to start from a copy of a tuned run, and a pipeline of the same function."""

    def settings(way):
        run = shutil.copytree(
            request.getfixturevalue("tuned_whole" if way == "whole" else "tuned_lora"), tmp_path / "t"
        )
        if way == "whole":
            return [f"checkpoint.init_from={run}"], [f"pipeline.path={request.getfixturevalue('tuned_whole')}/export"]
        frozen = "models.text_encoder.mode=lora", "models.text_encoder.lora.frozen=true"
        files = [f"models.{name}.path={run / 'export' / loras.KOHYA}" for name in ("unet", "text_encoder")]
        own = files if way == "file" else [f"checkpoint.init_from={run}"]
        return [*LORA, *frozen, *own], [*LORA, f"pipeline.path={request.getfixturevalue('merged')}"]

    return settings


@pytest.mark.parametrize(
    ("way", "more"),
    [("file", []), wide("whole", []), wide("checkpoint", []), wide("file", ["precision=bf16"])]
    + [wide(way, ["fsdp.engine=fsdp1"]) for way in ("file", "whole")],
)
def test_dpo_starts_at_ln_2_and_keeps_its_reference(way, more, job, start, tmp_path, forked_ranks):
    settings = job("dpo", *start(way)[0], *more)
    unbroken = train(*settings, f"output_dir={tmp_path / 'unbroken'}", ranks=1)
    assert unbroken.losses[0] == pytest.approx(math.log(2), abs=1e-6)
    assert abs(unbroken.losses[2] - math.log(2)) > 1e-4
    train(*settings, "train.stop_at=1", ranks=1)
    shutil.rmtree(tmp_path / "t" / "checkpoints")
    resumed = train(*settings)
    assert resumed.losses == pytest.approx(unbroken.losses, rel=0.05 if "precision=bf16" in more else 1e-4)
    command("export", resumed.folder, "-o", tmp_path / "again")
    assert not [*resumed.folder.glob("export/reference*"), *tmp_path.glob("again/reference*")]


@pytest.mark.parametrize(
    ("name", "way"),
    [("dmd2", "file"), *(wide("dmd2", way) for way in ("checkpoint", "whole"))]
    + [wide("lcm", way) for way in ("file", "checkpoint", "whole")],
)
def test_the_first_step_of_a_distillation_is_that_of_the_merged_model(name, way, job, start):
    """The student's own rate is too small to matter to the critic's phase."""
    runs = [train(*job(name, *each, "train.steps=1", "models.unet.lr=1e-9"), ranks=1) for each in start(way)]
    found, wanted = ({k: v for k, v in run.metrics[0].items() if k.startswith("loss")} for run in runs)
    assert found == pytest.approx(wanted, rel=1e-3)


@pytest.mark.wide
def test_a_student_that_is_distilled_further_keeps_its_teacher(job):
    first = train(*job("lcm", *LORA, "models.unet.lr=0.2"), ranks=1).folder
    for way in (f"checkpoint.init_from={first}", f"models.unet.path={first / 'export'}"):
        found, wanted = (train(*job("lcm", *LORA, way, *m), ranks=1) for m in ([], ["models.teacher.from_base=true"]))
        assert found.losses == wanted.losses


@pytest.mark.wide
def test_a_run_that_had_the_base_as_its_reference_goes_on_with_it(job, start, tmp_path):
    """As those of earlier releases had, whose configs lack the key."""
    settings = job("dpo", *start("file")[0])
    unbroken = train(*settings, "models.reference.from_base=true", f"output_dir={tmp_path / 'unbroken'}", ranks=1)
    assert abs(unbroken.losses[0] - math.log(2)) > 1e-3
    train(*settings, "models.reference.from_base=true", "train.stop_at=1", ranks=1)
    assert train(*settings, "checkpoint.allow_changes=true", ranks=1).losses == unbroken.losses


@pytest.mark.wide
def test_a_tuned_run_is_sampled_and_started_from(job, start):
    first = train(*job("dpo", *(settings := start("checkpoint")[0])), ranks=1)
    assert len(sample(first, "sample.prompts=owl", "sample.per_prompt=1", "sample.steps=2", ranks=1)) == 1
    again = *settings, f"checkpoint.init_from={first.folder}", "train.steps=1"
    assert train(*job("dpo", *again), ranks=1).losses == pytest.approx([math.log(2)], abs=1e-6)
    plain = train(*job("sd_unet_te", *again), ranks=1)
    tensors = [load_file(run.folder / "export" / loras.DIFFUSERS) for run in (first, plain)]
    assert all(torch.equal(tensors[0][key], tensors[1][key]) == key.startswith("text") for key in tensors[0])


@pytest.mark.parametrize("way", ["whole", wide("checkpoint"), wide("file")])
def test_class_images_are_the_tuned_models(way, job, start):
    own, same = start(way)
    prompts = "task.instance_prompt=red owl", "task.class_prompt=owl", "task.class_images=1", "sample.steps=2"
    settings = job("dreambooth", *own, *prompts, "train.steps=1")
    [file] = (train(*settings, ranks=1).folder / "class_images").glob("*.png")
    pipe = reference.load(same[-1].partition("=")[2])
    options = {"guidance_scale": config_of(*settings).sample.guidance, "height": tiny.SIDE, "width": tiny.SIDE}
    generator = torch.Generator().manual_seed(derive_seed("class", 0))
    assert difference(Image.open(file), pipe("owl", num_inference_steps=2, generator=generator, **options)[0][0]) <= 1


def test_repa_normalises_as_its_encoders_processor_does(job, tmp_path):
    sizes = {"hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 12, "patch_size": 3}
    CLIPVisionModel(CLIPVisionConfig(**sizes)).save_pretrained(tmp_path)
    (processor := CLIPImageProcessorPil(do_resize=False, do_center_crop=False)).save_pretrained(tmp_path)
    config = config_of(*job("repa", f"models.encoder.path={tmp_path}", f"task.encoder_size={tiny.SIDE}"))
    task = set_up_task(config, open_pipeline(config))
    example = task.dataset().example(0)
    wanted = processor(to_images(example.pixels[None]), return_tensors="pt").pixel_values[0]
    torch.testing.assert_close(task.prepare(example, Draws(0, 0))["encoder_pixels"], wanted)
