"""`backend=cuda` on a device that has CUDA's rules and the CPU's arithmetic. test_gpu.py is for real GPUs."""

import shutil
import sys
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from tests.optim.replay import RecordGradients
from tests.optim.test_presets import assert_all_follow
from tests.support import families, language_families, tiny, toys, wan
from tests.support.compare import (
    assert_follows,
    assert_identical,
    assert_metrics,
    assert_same_updates,
    difference,
    weights_of,
)
from tests.support.marks import wide, wide_but
from tests.support.ranks import sample, train
from tests.support.second_device import SecondDevice, compile_runtime
from trainer.config.compose import choices

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not torch.__version__.endswith("+cpu"), reason="needs Linux and torch's CPU build"
)

LAYOUT = "train.micro_batch_size=2", "fsdp.strategy=full", "data.cache=false"  # which spares the wait for `auto`
SHORT = "train.steps=3", "train.batch_size=2", "data.workers=0"
SAMPLING = "sample.every=3", "sample.steps=1", "sample.per_prompt=1"
VALIDATION = "validation.fraction=0.1", "validation.max_samples=2"


@pytest.fixture(scope="session")
def runtime(tmp_path_factory):
    return compile_runtime(tmp_path_factory.mktemp("runtime"))


@pytest.fixture
def device(runtime, tmp_path):
    return SecondDevice(runtime, tmp_path)


@pytest.fixture
def on_device(device, tmp_path):
    """`train`, which fails if the host waits in a steady step, other than for what `may_wait` names."""

    def run(*settings, ranks=1, may_wait=(), steady_from=2, prepare=device, **options):
        run = train(
            f"output_dir={tmp_path / 'run'}",
            *LAYOUT,
            *settings,
            "backend=cuda",
            ranks=ranks,
            prepare=prepare,
            **options,
        )
        for rank in range(ranks) if run.status == 0 else ():
            steady = device.steps(rank)[steady_from - 1 :]
            assert steady
            assert all(step.operators for step in steady)
            waits = {wait for step in steady for wait in step.waits if not any(place in wait for place in may_wait)}
            assert not waits, "The host waits for:\n" + "\n".join(sorted(waits))
        return run

    return run


# The device is strict


@dataclass
class Careless(toys.Regression):
    """Each of these passes on a CPU."""

    def loss(self, models, batch, phase):
        points = batch["points"]
        careless = {
            "host tensor": lambda: points + torch.ones(3),
            "host scalar in a list": lambda: torch.stack([points.sum(), torch.tensor(1.0)]),
            "host generator": lambda: torch.randn(3, device=points.device, generator=torch.Generator()),
            "half norm": lambda: torch.layer_norm(points.bfloat16(), [3], points[0], points[0]),
            "numpy": lambda: points.numpy(),
            "item": lambda: points.sum().item(),
            "branch": lambda: bool(points.isfinite().all()),
            "mask": lambda: points[points > 0],
            "constant": lambda: torch.tensor([1.0, 2.0], device=points.device),
            "unpinned": lambda: torch.ones(3).to(points.device, non_blocking=True),
            "host index": lambda: points[torch.tensor([0, 1])],
        }
        for kind in self.kind.split(", "):
            careless[kind]()
        return super().loss(models, batch, phase)


CARELESS = f"task._target_={__name__}.Careless"


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("host tensor", "Expected all tensors to be on the same device"),
        wide("host scalar in a list", "Expected all tensors to be on the same device"),
        wide("host generator", "Expected a 'cuda' device type"),
        wide("half norm", "Expected one dtype"),
        wide("numpy", "can't convert cuda:0 device type tensor"),
    ],
)
def test_what_cuda_refuses_fails(kind, words, on_device, toy):
    assert words in on_device(*toy, CARELESS, f"+task.kind={kind}", "precision=fp32", status=1).output


@pytest.mark.smoke
def test_each_wait_in_a_steady_step_fails(on_device, device, toy):
    kinds = "+task.kind='item, branch, mask, constant, unpinned, host index'"
    with pytest.raises(AssertionError, match="The host waits"):
        on_device(*toy, CARELESS, kinds, "train.micro_batch_size=4")
    assert [wait.partition(" in <lambda>")[0] for wait in device.steps()[1].waits] == [
        *["_local_scalar_dense"] * 2,
        "index",
        "a copy to the device",
        "a copy from unpinned memory",
        "index",
    ]


@dataclass
class WithoutEvents:
    device: SecondDevice

    def __call__(self, rank):
        self.device(rank)
        torch.cuda.Event.synchronize = lambda event: None


def test_a_copy_that_is_read_before_it_has_arrived_fails(device, toy):
    settings = *toy, *LAYOUT, "backend=cuda"
    assert "is not finite" in train(*settings, ranks=1, prepare=WithoutEvents(device), status=1).output


# Jobs and families

JOBS = sorted(set(choices("experiment")) - {"custom"})
# Stock chat models read how many image tokens a batch has, and whether any row is padded.
CHAT_READS = "transformers/", "masked_select in the backward pass"
# Rollouts are sampled and judged on the host. The passes that train on them wait only where a stock model does.
ROLLOUT_READS = "tasks/nft.py", "tasks/rollouts.py", "training/rollouts.py", "in to_host (", "in to_device ("
GRPO_READS = *ROLLOUT_READS, "in rollout (", "families/language_model.py", "transformers/"
READS = {"vlm_chat": CHAT_READS, "nft": ROLLOUT_READS, "grpo": GRPO_READS}


def codes(completions):
    """A reward that tells any two rollouts apart."""
    return [sum(map(ord, text)) for text in completions]


def job_settings(name):
    settings = [f"+experiment={name}", *SHORT, *SAMPLING]
    settings += {
        "dreambooth": ["task.class_images=2"],
        "textual_inversion": [],
        "vlm_chat": ["data.path=shapes:chat_held_out"],
    }.get(name, ["data.path=shapes:held_out"])  # the smallest collection
    settings += ["sample.prompts=[a circle]"] * (name not in ("clip", "llava", "vae", "vae_gan"))
    settings += {
        "nft": ["task.group_size=2", "task.steps=2"],
        "video": ["models.transformer.mode=frozen"],  # an expert's first step is checked on the host
        "grpo": ["task.group_size=2", "task.max_new_tokens=3", "task.kl_weight=10", f"task.rewards=[{__name__}.codes]"],
    }.get(name, [])
    # Or steps with and without the student would alternate. DMD2 has no validation loss.
    return [*settings, *(["task.student_every=1"] if name.startswith("dmd2") else VALIDATION)]


@pytest.mark.parametrize("precision", ["auto", wide("fp16")])
@pytest.mark.parametrize("name", JOBS)
def test_a_job_trains_validates_and_samples(name, precision, on_device, device):
    has_one_shape = name not in ("vlm_chat", "grpo")
    on_device(*job_settings(name), f"precision={precision}", may_wait=READS.get(name, ()))
    _, second, third = device.steps()
    assert not has_one_shape or precision == "fp16" or second.operators == third.operators


@pytest.mark.wide
@pytest.mark.parametrize("name", JOBS)
def test_a_sharded_job_has_the_losses_of_a_cpu(name, on_device, tmp_path):
    settings = *job_settings(name), "precision=fp32", "fsdp.small_params=0"
    run = on_device(*settings, ranks=2, may_wait=READS.get(name, ()))
    on_cpu = train(*settings, "backend=cpu", f"output_dir={tmp_path / 'cpu'}", ranks=1)
    assert run.losses == pytest.approx(on_cpu.losses, rel=1e-3, abs=1e-6)


BUILDERS = {name: build for name, (build, _) in families.FAMILIES.items()}
BUILDERS |= {"sd21": lambda: tiny.tiny_pipeline(prediction="v_prediction"), "ddpm": tiny.tiny_ddpm}
BUILDERS |= {"autoencoder": tiny.tiny_vae, "wan": lambda: wan.pipeline("i2v")}
FAMILIES = [*BUILDERS, *(name for name in language_families.FAMILIES if name != "krea2")]
# Under `zero_cond_t`, the stock transformer builds the index of its source tokens from a list, in every pass.
EDIT_COPY = ("transformer_qwenimage.py",)
WITHOUT_TEXT = ("ddpm", "autoencoder")


def test_no_family_is_left_out():
    in_jobs = {
        "mini",
        "wan_mini",
        "none",
        *(name + suffix for name in ("chat", "clip", "lm", "vlm") for suffix in ("", "_mini")),
    }
    assert set(FAMILIES) == set(choices("pipeline")) - in_jobs


@pytest.fixture
def family(name, images, tmp_path):
    torch.manual_seed(0)
    if name in BUILDERS:
        BUILDERS[name]().save_pretrained(tmp_path / "model")
    else:
        language_families.FAMILIES[name].save(tmp_path / "model")
    settings = [f"+experiment={'vae' if name == 'autoencoder' else 'sd_unet_te'}", f"pipeline={name}"]
    settings += [f"pipeline.path={tmp_path / 'model'}", f"data.path={images}", f"data.resolution={tiny.SIDE}"]
    settings += ["sample.prompts=[big cat]"] * (name not in WITHOUT_TEXT)
    settings += [f"pipeline.t5_tokens={families.T5_TOKENS}"] * (name in ("sd3", "flux"))
    settings += [f"pipeline.prompt_tokens={language_families.PROMPT_TOKENS}"] * (name in language_families.FAMILIES)
    settings += [f"data.conditioning_path={images}"] * (name == "qwen_image_edit")
    settings += ["data.path=shapes:held_out", "data.frames=5"] * (name == "wan")
    return [*settings, *SHORT, *SAMPLING, *VALIDATION, *["sample.steps=2"] * name.startswith("qwen")]


@pytest.mark.parametrize("name", wide_but(set(FAMILIES) - {"sd15", "sd21", "autoencoder"}, FAMILIES))
def test_a_family_trains_validates_and_samples(name, family, on_device, device):
    # Unless its outputs are cached, the encoder of the family that edits reads as a chat model does.
    in_encoder = *CHAT_READS, "_index_put_impl_ in the backward pass"
    on_device(*family, may_wait=(*EDIT_COPY, *in_encoder) * (name == "qwen_image_edit"))
    _, second, third = device.steps()
    assert second.operators == third.operators


@pytest.mark.parametrize("name", wide_but(["qwen_image_edit"], [name for name in FAMILIES if name not in WITHOUT_TEXT]))
def test_a_quantized_lora_on_cached_encodings(name, family, on_device):
    denoiser = "unet" if name in ("sd15", "sd21", "sdxl") else "transformer"
    lora = "roles.denoiser=lora", "roles.text_encoders=frozen", f"models.{denoiser}.quantize=nf4"
    on_device(
        *family,
        *lora,
        "data.cache=true",
        "fsdp.activation_checkpointing=true",
        may_wait=EDIT_COPY * (name == "qwen_image_edit"),
    )


@pytest.mark.wide
@pytest.mark.parametrize("kind", ["dora", "lokr", "loha"])
@pytest.mark.parametrize("name", ["sd15"])
def test_other_kinds_of_adapter_beside_a_helper(kind, name, family, on_device, tmp_path):
    layer = "unet.mid_block.attentions.0.transformer_blocks.0.attn1.to_q"
    tensors = {f"{layer}.lora_A.weight": torch.ones(2, 8), f"{layer}.lora_B.weight": torch.ones(8, 2) / 100}
    save_file(tensors, helper := tmp_path / "helper.safetensors")
    own = f"lora.kind={kind}", "lora.targets=[to_q,conv1]", "quantize=nf4", f"helper_lora.path={helper}"
    on_device(*family, "roles.denoiser=lora", "roles.text_encoders=frozen", *(f"models.unet.{each}" for each in own))


# Layouts and optimizers


def waits_of(settings):
    if "fsdp.offload=true" in settings:  # the gradients move to the host, whose optimizer works with the device
        return "Event.synchronize in the backward pass", "trainer/sharding/", "trainer/optim/", "to the host in read ("
    if "fsdp.engine=fsdp1" in settings:  # it keeps the host at most two gathers ahead
        return ("Event.synchronize",)
    return ()


LAYOUTS = [
    (1, ["backend.channels_last=true", "backend.cudnn_benchmark=true", "backend.attention=cudnn"]),
    (2, ["checkpoint.pinned_staging=true", "data.workers=1"]),
    (2, ["fsdp.offload=true", "fsdp.activation_checkpointing=true"]),
    (2, ["fsdp.strategy=replicate"]),
    (2, ["fsdp.engine=fsdp1"]),
    (4, ["fsdp.strategy=hybrid", "fsdp.group_size=2", "fsdp.prefetch=1"]),
]


@pytest.mark.wide
@pytest.mark.parametrize(("ranks", "layout"), LAYOUTS)
def test_the_main_job_matches_plain_pytorch_across_a_background_save(ranks, layout, on_device, quick, expected):
    settings = *quick, *layout, "precision=fp32", "checkpoint.every=3", "train.micro_batch_size=3"
    on_device(*settings, "train.stop_at=5", ranks=ranks, may_wait=waits_of(layout))
    assert_follows(on_device(*settings, ranks=ranks, may_wait=waits_of(layout)), expected())


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, ["models.first.strategy=replicate", "precision=bf16", "data.workers=1", "checkpoint.pinned_staging=true"]),
        (2, ["fsdp.strategy=grad_op", "precision=fp16", "precision.initial_scale=64", "+task.kind=overflows"]),
        (1, ["precision=fp16", "precision.initial_scale=64", "optimizer=sgd", "optimizer.eps=null"]),
        (1, ["precision.master=bf16"]),
        (2, ["fsdp.offload=true"]),
        (2, ["fsdp.engine=fsdp1"]),
    ],
)
def test_half_precision_with_an_average_resumes_and_follows_a_cpu(ranks, layout, on_device, toy, tmp_path):
    """It resumes from the save that ran in the background."""
    settings = *toy, "precision=bf16", *layout, "models.last.ema=0.5", "train.micro_batch_size=1", "checkpoint.every=3"
    first = on_device(*settings, "train.stop_at=4", ranks=ranks, may_wait=waits_of(layout))
    shutil.rmtree(first.folder / "checkpoints" / "step-00000004")
    run = on_device(*settings, ranks=ranks, may_wait=waits_of(layout))
    on_cpu = train(*settings, f"output_dir={tmp_path / 'cpu'}", ranks=ranks)
    assert run.losses == pytest.approx(on_cpu.losses, rel=0.02)
    start = weights_of(toys.start())
    assert_same_updates(run.weights, on_cpu.weights, start, 0.1)


@pytest.mark.parametrize(("ranks", "layout"), [(2, []), wide(1, []), wide(2, ["fsdp.offload=true"])])
def test_every_optimizer_matches_its_library_across_a_resume(ranks, layout, on_device, device):
    settings = "+experiment=optimizers", "precision=fp32", *layout
    options = {"ranks": ranks, "may_wait": waits_of(layout), "prepare": RecordGradients(device)}
    on_device(*settings, "train.stop_at=4", **options)
    assert_all_follow(on_device(*settings, **options))


def test_the_defaults_of_a_gpu_choose_a_layout_and_tune_it(on_device, toy):
    defaults = "train.micro_batch_size=null", "fsdp.strategy=null", "data.cache=null", "backend.tune=true"
    run = on_device(*toy, *defaults, "precision=fp32", ranks=2, may_wait=["graphs.py", "in rehearse ("])  # if they win
    assert "Chose train.micro_batch_size=2" in run.output
    assert "Tuned in" in run.output
    assert "Error" not in run.output
    assert_metrics(run, toys.fit(toys.start()))


def test_graphs_are_captured_and_match_plain_pytorch(on_device, device, toy):
    """Step 2 captures the graph, and waits to check it."""
    graphs = "backend.cuda_graphs=true", "fsdp.strategy=replicate", "train.micro_batch_size=1"
    run = on_device(*toy, *graphs, "precision=fp32", ranks=2, steady_from=3)
    assert device.steps()[3].operators.count("graph []") == 2
    assert_metrics(run, toys.fit(toys.start()))


def test_the_sample_command_draws_what_a_cpu_draws(on_device, device, quick):
    run = on_device(*quick, "precision=fp32", "train.steps=2", "train.batch_size=2")
    settings = "sample.prompts=[big owl]", "sample.steps=2", "sample.per_prompt=1"
    [image] = sample(run, *settings, "backend.name=cuda", prepare=device)
    [expected] = sample(run, *settings, "backend.name=cpu", ranks=1)
    assert difference(image, expected) <= 1


class ByKeyword(nn.Module):
    """It calls its blocks as Flux does, where torch's checkpointing sees no device and so keeps no generator."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.3)) for _ in range(2))

    def forward(self, points):
        for block in self.blocks:
            points = block(input=points)
        return points


def test_dropout_resumes_exactly_and_is_recomputed_with_the_same_masks(on_device, device, toy, tmp_path):
    """The device has a generator of its own."""
    settings = *toy, f"models.first._target_={__name__}.ByKeyword", "precision=fp32"
    unbroken = on_device(*settings, f"output_dir={tmp_path / 'unbroken'}")
    draws = str(device.steps()[1].operators).count("native_dropout ")
    on_device(*settings, "train.stop_at=3")
    resumed = on_device(*settings, "models.first.activation_checkpointing=true")
    assert str(device.steps()[1].operators).count("native_dropout ") == 2 * draws > 0
    assert resumed.losses == unbroken.losses
    assert_identical(resumed.weights, unbroken.weights)
