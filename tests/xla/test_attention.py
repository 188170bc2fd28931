"""Attention on XLA against PyTorch's on the CPU. The TPU's kernel runs in Pallas's interpret mode."""

import copy
import functools
import json
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tests.support import families
from tests.support.ranks import CONTEXT, train
from tests.xla import pallas
from tests.xla.test_xla import UNOPTIMISED, on_xla
from trainer.distributed import xla

KERNELS = {"_flash_attention_impl", "_flash_attention_bwd_dq", "_flash_attention_bwd_dkv"}
SEEN_KEYS = (torch.arange(640) < torch.tensor([[530], [0]]))[:, None, None]


def start_two_devices():
    os.environ |= UNOPTIMISED | {"CPU_NUM_DEVICES": "2"}
    import torch_xla.runtime as xr

    xr.use_spmd()
    pallas.interpret_kernels()
    xla.replace_attention(True)


@pytest.fixture(scope="module")
def in_xla_process():
    with ProcessPoolExecutor(1, CONTEXT, start_two_devices) as pool:
        yield lambda function, *args, **kwargs: pool.submit(function, *args, **kwargs).result()


def compare(call, inputs, tolerance=1e-4, context=nullcontext):
    """Checks the output and the gradients. Returns the kernels that ran."""
    import torch_xla

    pallas.CALLS.clear()
    results = []
    for device in ("xla", "cpu"):
        moved = [tensor.detach().to(device).requires_grad_(tensor.requires_grad) for tensor in inputs]
        with context(device):
            output = call(*moved).float()
        if output.requires_grad:
            output.square().sum().backward()
        torch_xla.sync()
        results.append([output.cpu(), *(tensor.grad.float().cpu() for tensor in moved if tensor.grad is not None)])
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() <= tolerance * expected.norm()
    return list(pallas.CALLS)


def attend(queries=512, keys=512, batch=2, width=8, key_heads=2, needs_gradient="qkv", mask=None, how="", **options):
    torch.manual_seed(0)
    shapes = {"q": (2, queries), "k": (key_heads, keys), "v": (key_heads, keys)}
    inputs = [torch.randn(batch, *shape, width, requires_grad=name in needs_gradient) for name, shape in shapes.items()]

    def call(query, key, value):
        value = value.bfloat16() if how == "autocast" else value
        return scaled_dot_product_attention(query, key, value, mask if mask is None else mask.to(key.device), **options)

    context = {
        "autocast": lambda device: torch.autocast(device, torch.bfloat16),
        "math": lambda device: sdpa_kernel(SDPBackend.MATH),
        "no_grad": lambda device: torch.no_grad(),
    }.get(how, nullcontext)
    return compare(call, inputs, 2e-2 if how == "autocast" else 1e-4, context)


FLASH = {
    "whole blocks": {},
    "padded, causal, grouped": {"queries": 1100, "keys": 1100, "is_causal": True, "key_heads": 1, "enable_gqa": True},
    "hidden keys, a wide head, a scale": {"keys": 640, "mask": SEEN_KEYS, "width": 160, "scale": 0.1},
    "only the values train": {"needs_gradient": "v"},
    "fp32 queries and bf16 values": {"how": "autocast"},
}
PLAIN = {
    "few keys": {"keys": 77},
    "few keys, fp32 queries and bf16 values": {"keys": 77, "how": "autocast"},
    "a batch that the devices do not divide": {"batch": 3},
    "too wide a head": {"width": 264},
    "a bias": {"mask": torch.linspace(-1, 1, 512).expand(2, 1, 1, 512)},
    "a mask for each query": {"mask": torch.ones(512, 512).tril().bool()},
    "dropout": {"dropout_p": 1e-12},
    "the math backend": {"how": "math"},
}


@pytest.mark.parametrize("case", FLASH)
def test_the_kernel_equals_plain_attention_on_each_devices_own_sample(case, in_xla_process):
    calls = in_xla_process(attend, **FLASH[case])
    assert {(name, shape[0]) for name, shape in calls} == {(name, 1) for name in KERNELS}


def test_the_kernel_without_gradients(in_xla_process):
    assert in_xla_process(attend, how="no_grad") == [("_flash_attention_impl", (1, 2, 512, 8))]


@pytest.mark.parametrize("case", PLAIN)
def test_what_the_kernel_cannot_take_goes_the_plain_way(case, in_xla_process):
    assert in_xla_process(attend, **PLAIN[case]) == []


def through_stock_model(name):
    from transformers import LlamaConfig, LlamaModel

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    if name == "llama":
        model = LlamaModel(LlamaConfig(vocab_size=4, num_key_value_heads=1, **sizes))
    else:
        model = torch.nn.TransformerEncoderLayer(16, 2, 16, dropout=0.0, batch_first=True)

    def call(hidden):
        moved = copy.deepcopy(model).to(hidden.device)
        return hidden + (moved(inputs_embeds=hidden).last_hidden_state if name == "llama" else moved(hidden))

    return compare(call, [torch.randn(2, 512, 16, requires_grad=True)])


@pytest.mark.parametrize("name", ["llama", "torch.nn"])
def test_stock_models_reach_the_kernel(name, in_xla_process):
    assert {kernel for kernel, _ in in_xla_process(through_stock_model, name)} == KERNELS


def as_on_a_tpu(file, rank):
    def replace_attention(flash, replace=xla.replace_attention):
        pallas.interpret_kernels()
        replace(True)

    def flash(*args, call=xla._flash):
        output = call(*args)
        file.write_text(json.dumps(pallas.CALLS))
        return output

    xla.replace_attention, xla._flash = replace_attention, flash


@pytest.fixture
def sd35(shared_settings, tmp_path):
    torch.manual_seed(0)
    families.sd3(qk_norm="rms_norm", pos_embed_max_size=24).save_pretrained(tmp_path / "base")
    kept = [setting for setting in shared_settings if not setting.startswith(("pipeline", "models"))]
    own = "pipeline=sd3", f"pipeline.path={tmp_path / 'base'}", f"pipeline.t5_tokens={families.T5_TOKENS}"
    return [*kept, *own, "roles.text_encoders=frozen", "models.transformer.lr=0.01", "train.steps=3"]


def test_sd35_trains_in_bf16(sd35, tmp_path):
    """Its norm of queries and keys has fp32 weights."""
    run = on_xla(*sd35, "precision=bf16", f"output_dir={tmp_path / 'xla'}", devices=2)
    assert run.losses == pytest.approx(train(*sd35, f"output_dir={tmp_path / 'cpu'}", ranks=1).losses, rel=2e-2)


def test_training_through_the_kernel_with_activation_checkpointing(sd35, tmp_path):
    settings = *sd35, "data.resolution=96", "train.batch_size=2", "fsdp.activation_checkpointing=true"
    prepare = functools.partial(as_on_a_tpu, tmp_path / "calls")
    run = on_xla(*settings, f"output_dir={tmp_path / 'xla'}", devices=2, prepare=prepare)
    plain = train(*settings, f"output_dir={tmp_path / 'cpu'}", ranks=1)
    assert {name for name, _ in json.loads((tmp_path / "calls").read_text())} == KERNELS
    assert run.losses == pytest.approx(plain.losses, rel=1e-4)
    torch.testing.assert_close(run.weights, plain.weights, atol=1e-4, rtol=0)
