"""Offloaded frozen weights that come to the device block by block."""

# ruff: noqa: F811 (fixtures are imported)
import gc
import json
import weakref
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from diffusers import FluxTransformer2DModel
from safetensors.torch import load_file
from torch import nn

from tests.distributed.test_second_device import device, on_device, pytestmark, runtime  # noqa: F401
from tests.planning.test_planning import planned
from tests.support import families, reference, tiny, toys
from tests.support.compare import assert_identical, assert_metrics, difference
from tests.support.marks import wide
from tests.support.ranks import run_function, sample, train
from tests.support.second_device import SecondDevice, install, late_uploads
from trainer.distributed import pinned
from trainer.sharding import fsdp2
from trainer.training.step import Stepper

LORA = "roles.denoiser=lora", "roles.text_encoders=frozen"
BLOCKS = 8


def adapters_of(run):
    return load_file(run.folder / "export" / "pytorch_lora_weights.safetensors")


# Any model


class Stack(nn.Module):
    """It calls its blocks out of order and one of them twice, and two of them share a weight."""

    def __init__(self, **sizes_of_the_toy):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)) for _ in range(4))
        self.blocks[3][0].weight = self.blocks[0][0].weight
        self.gain = nn.Parameter(torch.tensor(1.5))

    def forward(self, points):
        for at in 2, 0, 3, 1, 0:
            points = points + self.blocks[at](points)
        return points * self.gain


def awkward_loss(models, points):
    middle, hidden, inner = models["middle"], models["first"](points), []
    hook = middle.blocks[2][1].register_forward_hook(lambda *call: inner.append(call[-1]))
    output = middle(hidden)
    [slope] = torch.autograd.grad(output.sum(), hidden, create_graph=True)
    hook.remove()
    other = torch.func.functional_call(middle.blocks[2], {"2.bias": torch.ones(3, device=points.device)}, hidden)
    outside = hidden @ middle.blocks[1][2].weight + middle.gain
    extras = inner[0] + slope + other + outside + middle(hidden.flip(1))
    return (models["last"](output) - points).square().mean(1) + 0.01 * extras.square().mean(1)


def writing_loss(models, points):
    with torch.no_grad():
        models["middle"].blocks[1][2].bias.add_(0.1)
    return toys.regression_loss(models, points)


class Drifting(Stack):
    def __init__(self, **sizes_of_the_toy):
        super().__init__()
        self.blocks[1][0].register_forward_pre_hook(lambda layer, inputs: (layer.bias.data.add_(0.1), None)[1])


LOSSES = {"plain": toys.regression_loss, "awkward": awkward_loss, "writing": writing_loss}


@dataclass
class Uses(toys.Regression):
    def loss(self, models, batch, phase):
        return LOSSES[self.kind](models, batch["points"])


@pytest.mark.parametrize(
    ("model", "kind", "ranks", "layout"),
    [
        (Stack, "awkward", 1, []),
        (Stack, "plain", 2, ["models.middle.strategy=replicate", "models.middle.activation_checkpointing=true"]),
        (Stack, "writing", 1, ["models.middle.resident_blocks=1"]),
        (Drifting, "plain", 1, []),
    ],
)
def test_a_streamed_model_is_used_as_in_plain_pytorch(model, kind, ranks, layout, toy):
    job = f"task._target_={__name__}.Uses", f"+task.kind={kind}", f"models.middle._target_={__name__}.{model.__name__}"
    job = *job, "models.middle.offload=true", *layout
    run = train(*toy, *job, ranks=ranks)
    assert "streams" in run.output
    assert_metrics(run, toys.fit(toys.start() | {"middle": reference.seeded("middle", model)}, LOSSES[kind]), 1e-4)


def test_a_family_trains_and_samples_the_same_across_a_resume_that_starts_to_stream(settings, tmp_path):
    job = *settings, "roles.denoiser=lora", "roles.text_encoders=lora", "train.steps=4", "models.unet.ema=0.5"
    resident = train(*job, f"output_dir={tmp_path / 'resident'}", ranks=1)
    train(*job, "train.stop_at=2", ranks=1)
    streamed = train(*job, "fsdp.offload=true", "models.unet.resident_blocks=2", ranks=1)
    assert streamed.output.count("streams") == 3
    assert streamed.losses == resident.losses
    assert_identical(adapters_of(streamed), adapters_of(resident))
    drawing = "sample.prompts=[big owl]", "sample.steps=2", "sample.per_prompt=1"
    assert difference(*sample(streamed, *drawing, ranks=1), *sample(resident, *drawing, ranks=1)) == 0


@pytest.mark.wide
def test_a_model_that_was_trained_whole_is_streamed_to_sample(settings):
    run = train(*settings, "train.steps=1", "schedule.warmup_steps=0", ranks=1)
    drawing = "sample.prompts=[big owl]", "sample.steps=2", "sample.per_prompt=1"
    streamed = sample(run, *drawing, "models.unet.offload=true", ranks=1, prepare=forbid_fsdp)
    assert difference(*streamed, *sample(run, *drawing, ranks=1)) == 0


def forbid_fsdp(rank):
    fsdp2.fully_shard = None


def shrink_the_host(rank):
    fsdp2.host_memory_bytes = lambda: 10


def test_offload_that_the_host_cannot_hold_is_refused(toy):
    run = train(*toy, "models.middle.offload=true", ranks=1, prepare=shrink_the_host, status=2)
    assert "models.middle.quantize" in run.output


@pytest.mark.wide
def test_a_teacher_and_its_student_stream_one_base(settings, tmp_path, capsys):
    job = "+experiment=lcm", *settings[1:], *LORA, "train.steps=2", "devices=1"
    streamed = train(*job, "fsdp.offload=true", ranks=1)
    assert streamed.losses == train(*job, f"output_dir={tmp_path / 'resident'}", ranks=1).losses
    models = planned(capsys, *job, "fsdp.offload=true")["models"].values()
    assert sum(bool(model["streamed"] and model["base_holder"]) for model in models) > 1


# On the second device


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    """Its blocks outweigh all else, as a real one's do."""
    torch.manual_seed(0)
    pipeline, folder = families.flux(), tmp_path_factory.mktemp("flux")
    larger = {"num_layers": BLOCKS // 2, "num_single_layers": BLOCKS // 2, "num_attention_heads": 16}
    pipeline.transformer = FluxTransformer2DModel.from_config({**pipeline.transformer.config, **larger})
    pipeline.save_pretrained(folder)
    return folder


@dataclass
class Watched:
    """Writes how far ahead of its use each upload of the last step was requested, and that step's peak."""

    device: SecondDevice
    file: Path

    def __call__(self, rank):
        self.device(rank)
        uploads, take_step = late_uploads.install(), Stepper.step

        def step(stepper, batch):
            streamed = [master for block in stepper._engine.streamer.blocks.values() for master in block.masters]
            pins = [each for each in weakref.finalize._registry.values() if each.func is pinned._unpin]
            assert len(pins) == len(streamed), "the text encoders have given theirs back"
            uploads.head_starts.clear()
            torch.cuda.reset_peak_memory_stats()
            queued = take_step(stepper, batch)
            self.file.write_text(json.dumps([uploads.head_starts, torch.cuda.max_memory_allocated()]))
            return queued

        Stepper.step = step


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("resident", "settings"),
    [
        (2, ["precision=bf16", "models.transformer.quantize=nf4", "fsdp.activation_checkpointing=true"]),
        wide(0, ["precision=fp32"]),
        wide(5, ["precision=bf16", "models.transformer.quantize=int8", "models.transformer.recomputed_blocks=3"]),
    ],
)
def test_a_streamed_run_has_the_losses_of_a_resident_one_and_the_planned_peak(
    resident,
    settings,
    flux,
    images,
    on_device,
    device,
    tmp_path,
    capsys,
):
    """`on_device` also fails if the host waits, as it would for a copy back or from unpinned memory."""
    job = "+experiment=sd_unet_te", "pipeline=flux", f"pipeline.path={flux}", f"data.path={images}", *LORA, *settings
    job = *job, f"data.resolution={tiny.SIDE}", f"pipeline.t5_tokens={families.T5_TOKENS}", "data.cache=true"
    job = *job, "train.steps=3", "train.batch_size=1", "train.micro_batch_size=1", "data.workers=0", "sample.every=0"
    job = *job, "models.transformer.lora.rank=2"
    streaming = "fsdp.offload=true", f"models.transformer.resident_blocks={resident}"
    watched = Watched(device, tmp_path / "seen")
    run = on_device(*job, *streaming, prepare=watched)
    head_starts, peak = json.loads(watched.file.read_text())
    whole = on_device(*job, f"output_dir={tmp_path / 'resident'}", prepare=watched)
    assert run.losses == whole.losses
    assert_identical(adapters_of(run), adapters_of(whole))

    # With no resident block, what is outside the blocks comes too, as the model is called.
    blocks = head_starts if resident else head_starts[1:]
    assert len(blocks) == 2 * (BLOCKS - resident) - 1, "once each way, but for the last, which stays for the turn"
    assert min(blocks) > 0
    assert peak < json.loads(watched.file.read_text())[1]
    estimate = planned(capsys, *job, *streaming, "devices=1", "backend=cuda")["phases"]["training"]
    assert peak == pytest.approx(estimate, rel=0.1)


def pin_and_free(library):
    install(library)
    torch.empty(1, pin_memory=True)  # until the device has started, torch calls nothing pinned
    weight = pinned.pinned_like(torch.empty(5, 1000, dtype=torch.bfloat16, device="meta"), torch.device("cuda", 0))
    seen, address = [weight.is_pinned(), weight.untyped_storage().nbytes()], weight.data_ptr()
    del weight
    gc.collect()
    return [*seen, torch.cuda.cudart().cudaHostUnregister(address) != 0]


def test_pinned_memory_is_not_rounded_up_and_is_given_back(runtime):
    assert run_function(pin_and_free, None, runtime).results == [[True, 10_000, True]]
