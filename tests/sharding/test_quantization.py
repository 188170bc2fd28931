"""A quantised run against plain PyTorch on the weights that torchao gives."""

import gc
import math

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_, to_nf4

from tests.support import reference
from tests.support.compare import assert_metrics
from tests.support.faults import BeforeStep
from tests.support.ranks import config_of, train
from trainer import InputError
from trainer.sharding.quantization import QuantizedLinear

STEPS = 4
SETTINGS = ["models.unet.mode=lora", "models.unet.lora.rank=2", "models.unet.lr=1e-2", "models.unet.quantize=nf4"]
SETTINGS += ["models.text_encoder.mode=frozen", "models.text_encoder.quantize=int8", f"train.steps={STEPS}"]


def by_torchao(layer, kind):
    if kind == "int8":
        quantize_(holder := nn.Sequential(layer), Int8WeightOnlyConfig())
        return holder[0].weight.dequantize()
    block = math.gcd(layer.in_features, 64)
    return to_nf4(layer.weight.detach(), block, math.gcd(layer.weight.numel() // block, 256)).get_original_weight()


@pytest.fixture(scope="module")
def expected_lora(base, images):
    pipe, (pixels, captions) = reference.load(base), reference.read_folder(images)
    for model, kind in ((pipe.unet, "nf4"), (pipe.text_encoder, "int8")):
        for layer in [module for module in model.modules() if type(module) is nn.Linear]:
            layer.weight = nn.Parameter(by_torchao(layer, kind), requires_grad=False)
    reference.add_lora("unet", pipe.unet, ["to_q", "to_k", "to_v", "to_out.0"], 2, 2)

    def loss(positions, indices):
        return reference.diffusion_loss(pipe, pixels[indices], [captions[index] for index in indices], positions)

    rows = reference.fit(
        reference.modules_of(pipe), {"unet": 1e-2}, [(["unet"], loss)], reference.batches(13, 6, STEPS)
    )
    trained = {name: weight.detach() for name, weight in pipe.unet.named_parameters() if weight.requires_grad}
    return rows, {f"unet.{name.replace('.default', '')}": weight for name, weight in trained.items()}


def assert_follows(run, expected):
    assert_metrics(run, expected[0])
    exported = load_file(run.folder / "export" / "pytorch_lora_weights.safetensors")
    torch.testing.assert_close(exported, expected[1], atol=1e-4, rtol=0)


def has_only_a_quantised_denoiser(stepper):
    """The cached text encoder has left memory, and not just the root."""
    gc.unfreeze()
    kinds = {layer.kind for layer in gc.get_objects() if type(layer) is QuantizedLinear}
    assert kinds == {"nf4"}


def test_one_device_with_a_cached_text_encoder(settings, expected_lora):
    run = train(
        *settings, *SETTINGS, "data.cache=true", ranks=1, prepare=BeforeStep(1, 0, has_only_a_quantised_denoiser)
    )
    assert_follows(run, expected_lora)


def test_sharded_and_resumed_on_three_ranks(settings, expected_lora):
    train(*settings, *SETTINGS, "fsdp.small_params=0", "train.stop_at=2")
    run = train(*settings, *SETTINGS, "fsdp.small_params=0", "fsdp.activation_checkpointing=true", ranks=3)
    assert_follows(run, expected_lora)
    assert "fp32, nf4" in run.output


def test_bf16_follows_it(settings, expected_lora):
    run = train(*settings, *SETTINGS, "fsdp.small_params=0", "precision=bf16")
    assert run.losses == pytest.approx([row["loss"] for row in expected_lora[0]], rel=2e-2)


class Reader:
    def __init__(self, weight):
        self.read = lambda name, rows=slice(None): weight[rows]


@pytest.mark.parametrize("kind", ["int8", "nf4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(256, 128), (5, 6)])
def test_packed_rows_unpack_to_torchaos_weights(kind, dtype, shape):
    layer = reference.seeded("layer", lambda: nn.Linear(*shape[::-1], dtype=dtype)).requires_grad_(False)
    reader, quantized = Reader(layer.weight.clone()), nn.Linear(*shape[::-1], dtype=dtype, device="meta")
    QuantizedLinear.convert(quantized, kind)
    packed = torch.cat([quantized.read_packed(reader, "", rows, "cpu") for rows in (slice(0, 3), slice(3, None))])
    assert packed.shape == quantized.packed_weight.shape
    assert torch.equal(quantized.unpack(packed), by_torchao(layer, kind))


@pytest.mark.parametrize(
    ("changes", "words"),
    [(["models.unet.mode=train"], "applies to frozen weights"), (["fsdp.engine=fsdp1"], "needs fsdp.engine=fsdp2")],
)
def test_what_cannot_be_quantised_is_refused(changes, words, settings):
    with pytest.raises(InputError, match=words):
        config_of(*settings, *SETTINGS, *changes)
