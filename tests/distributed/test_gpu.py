"""CUDA and NCCL, on every GPU of the machine up to four."""

import pytest
import torch

from tests.support import faults, reference
from tests.support.compare import assert_follows, assert_same_updates, weights_of
from tests.support.faults import BeforeStep
from tests.support.ranks import exported_weights, train
from trainer.distributed.pinned import Upload
from trainer.training.step import Stepper

GPUS = min(torch.cuda.device_count(), 4)
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="needs a GPU")]


def on_gpus(*settings, **options):
    """With a micro-batch size, which spares each run the wait for `auto`."""
    return train("train.micro_batch_size=6", *settings, "backend=cuda", ranks=GPUS, **options)


def check_set_up(stepper):
    world, [optimizer, *_] = stepper._engine.world, stepper._optimizers.values()
    assert torch.cuda.current_device() == world.local_rank
    assert "nccl" in torch.distributed.get_backend()
    assert torch.distributed.get_backend(world.save_group) == "gloo"
    assert torch.backends.cuda.matmul.allow_tf32
    assert optimizer.defaults["fused"]


@pytest.mark.parametrize(
    "layout",
    [
        ["data.workers=2", "train.micro_batch_size=1"],
        ["fsdp.offload=true", "fsdp.activation_checkpointing=true"],
        ["fsdp.strategy=replicate", "sample.every=5", "sample.steps=2"],
        ["fsdp.engine=fsdp1"],
        ["checkpoint.pinned_staging=true", "backend.channels_last=true", "backend.cudnn_benchmark=true"],
        ["fsdp.strategy=hybrid", f"fsdp.group_size={2 if GPUS % 2 == 0 else 1}"],
    ],
)
def test_matches_plain_pytorch_across_a_background_save(layout, settings, expected):
    settings = *settings, *layout, "precision=fp32", "backend.tf32=false", "checkpoint.every=3"
    on_gpus(*settings, "train.stop_at=5")
    assert_follows(on_gpus(*settings), expected(), tolerance=1e-4)


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_half_precision_and_the_set_up(precision, settings, expected, base):
    run = on_gpus(
        *settings, f"precision={precision}", "precision.initial_scale=1024", prepare=BeforeStep(1, None, check_set_up)
    )
    assert run.losses == pytest.approx(expected().losses, rel=2e-2)
    assert_same_updates(run.weights, weights_of(reference.modules_of(expected().pipe)), exported_weights(base), 0.3)
    assert 0 < run.metrics[-1]["peak_memory_bytes"] < 1e9


def test_cuda_graphs_match_plain_pytorch(settings, expected):
    graphs = "backend.cuda_graphs=true", "fsdp.strategy=replicate", "train.micro_batch_size=1"
    run = on_gpus(*settings, *graphs, "precision=fp32", "backend.tf32=false", prepare=BeforeStep(9, None, check_graphs))
    assert_follows(run, expected(), tolerance=1e-4)


def check_graphs(stepper):
    assert len(stepper._graphs._replays) == 1


def forbid_waiting(rank):
    def step(stepper, batch, take_step=Stepper.step):
        torch.cuda.set_sync_debug_mode("error" if stepper.progress.step else "default")
        queued = take_step(stepper, batch)
        torch.cuda.set_sync_debug_mode("default")
        return queued

    Stepper.step = step


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_no_step_waits_for_the_device(precision, settings):
    run = on_gpus(*settings, f"precision={precision}", "models.unet.ema=0.5", "data.workers=2", prepare=forbid_waiting)
    assert len(run.metrics) == 10


def on_one_gpu(*settings, **options):
    return train("train.micro_batch_size=6", "data.cache=false", *settings, "backend=cuda", ranks=1, **options)


def delay_every_upload(rank):
    """The tiny model's copies would otherwise arrive in time even if nothing waited for them."""
    forbid_waiting(rank)

    def copy(upload, tensors, stock=Upload._copy):
        assert all(tensor.is_pinned() for tensor in tensors)
        torch.cuda._sleep(2_000_000)
        stock(upload, tensors)

    Upload._copy = copy


def delay_every_block(rank):
    """Then a copy that did not wait for the kernels before it would overwrite weights that they have yet to read."""
    forbid_waiting(rank)

    def wait(upload, stock=Upload.wait):
        torch.cuda._sleep(2_000_000)
        return stock(upload)

    Upload.wait = wait


@pytest.mark.parametrize(
    ("delay", "layout"),
    [
        (delay_every_upload, ["models.unet.quantize=int8", "fsdp.activation_checkpointing=true"]),
        (delay_every_block, []),
    ],
)
def test_streamed_blocks_give_the_losses_of_resident_ones(delay, layout, settings, tmp_path):
    job = *settings, *layout, "roles.denoiser=lora", "precision=fp32", "backend.tf32=false"
    job = *job, "roles.text_encoders=frozen", "train.steps=4"
    streamed = on_one_gpu(*job, "fsdp.offload=true", "models.unet.resident_blocks=2", prepare=delay)
    assert streamed.losses == pytest.approx(on_one_gpu(*job, f"output_dir={tmp_path / 'resident'}").losses, rel=1e-5)


def test_the_step_inside_the_backward_pass_is_the_usual_one(settings, tmp_path):
    job = *settings, "precision=fp32", "backend.tf32=false", "train.max_grad_norm=null"
    run = on_one_gpu(*job, "train.step_in_backward=true", prepare=forbid_waiting)
    assert run.losses == pytest.approx(on_one_gpu(*job, f"output_dir={tmp_path / 'usual'}").losses, rel=1e-4)


def test_the_default_micro_batch_is_chosen(settings):
    assert "Chose train.micro_batch_size=" in on_gpus(*settings, "train.micro_batch_size=null").output


def exhaust_gpu(stepper):
    torch.empty(2**44, dtype=torch.uint8, device="cuda")


@pytest.mark.parametrize(
    ("fault", "words"), [(exhaust_gpu, "ran out of memory"), (faults.stall, "backend.stall_seconds")]
)
def test_failures_end_the_job(fault, words, settings):
    run = on_gpus(*settings, "backend.stall_seconds=20", prepare=BeforeStep(3, GPUS - 1, fault), status=1)
    assert words in run.output
