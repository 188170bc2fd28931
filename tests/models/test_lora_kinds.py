"""DoRA, LoKr and LoHa, and a helper LoRA, against stock PEFT in plain PyTorch."""

import functools
import math

import pytest
import torch
import transformers
from peft import LoKrConfig, get_peft_model
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

from tests.models.test_pretrained import open_spec
from tests.planning.test_planning import planned
from tests.sharding.test_quantization import by_torchao
from tests.support import comfyui, loras, reference, tiny
from tests.support.compare import assert_metrics, difference
from tests.support.loras import KOHYA, merged
from tests.support.marks import wide, wide_but
from tests.support.ranks import command, config_of, train
from tests.tasks.test_denoiser_jobs import opened
from trainer import InputError
from trainer.families.base import open_pipeline
from trainer.training.assembly import set_up_task

KINDS = ["dora", "lokr", "loha"]
TARGETS = ["attn1.to_q", "attn2.to_v", "ff.net.0.proj", "conv1", "proj_in"]
STEPS, RATE, DECAY = 4, 2e-2, 0.5


@pytest.fixture
def job(settings):
    def make(kind, *more):
        own = f"kind={kind}", "rank=2", "alpha=6", f"targets=[{','.join(TARGETS)}]"
        roles = "models.unet.mode=lora", "models.text_encoder.mode=frozen", f"models.unet.lr={RATE}"
        return [*settings, *roles, *(f"models.unet.lora.{each}" for each in own), f"train.steps={STEPS}", *more]

    return make


@pytest.fixture(scope="module")
def by_peft(base, images):
    @functools.cache
    def fit(kind, quantize=None, helper=None):
        """The metrics, and the trained UNet."""
        pipe, (pixels, captions) = reference.load(base, ["unet"] * (kind is None)), reference.read_folder(images)
        for layer in [module for module in pipe.unet.modules() if quantize and type(module) is nn.Linear]:
            layer.weight = nn.Parameter(by_torchao(layer, quantize), requires_grad=False)
        if kind:
            reference.add_lora("unet", pipe.unet, TARGETS, 2, 6, kind)
        hooks = [pipe.unet.get_submodule(path).register_forward_hook(hook) for path, hook in helper_hooks(helper)]

        def loss(positions, indices):
            return reference.diffusion_loss(pipe, pixels[indices], [captions[index] for index in indices], positions)

        phases, batches = [(["unet"], loss)], reference.batches(13, 6, STEPS)
        rows = reference.fit(reference.modules_of(pipe), {"unet": RATE if kind else 1e-3}, phases, batches)
        for hook in hooks:
            hook.remove()
        return rows, pipe.unet

    return fit


def assert_weights(found, wanted):
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_one_rank_and_then_two_follow_peft(kind, job, by_peft, base, tmp_path):
    rows, unet = by_peft(kind)
    train(*job(kind, "train.stop_at=2"), ranks=1)
    run = train(*job(kind, "fsdp.small_params=0", "fsdp.activation_checkpointing=true", "train.micro_batch_size=2"))
    assert_metrics(run, rows)
    assert "global generator" not in run.output
    assert_weights(merged(opened(run).unet), merged(unet))

    plain = reference.load(base).unet
    denoiser = comfyui.Denoiser(plain)
    weights = denoiser.weights(plain.state_dict())
    denoiser.load(weights, load_file(run.folder / "export" / KOHYA))
    assert_weights(weights, denoiser.weights(merged(unet)))

    command("export", run.folder, "-o", tmp_path / "whole", "export.merge_lora=true")
    assert_weights(reference.load(tmp_path / "whole").unet.state_dict(), merged(unet))
    assert max((merged(unet)[key] - own).abs().max() for key, own in plain.state_dict().items()) > 5e-3


@pytest.mark.parametrize("kind", wide_but(["dora"], KINDS))
def test_two_ranks_and_then_one_on_a_quantised_base(kind, job, by_peft):
    train(*job(kind, "models.unet.quantize=nf4", "fsdp.small_params=0", "train.stop_at=2"))
    assert_metrics(train(*job(kind, "models.unet.quantize=nf4"), ranks=1), by_peft(kind, "nf4")[0])


@pytest.mark.wide
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "layout",
    [
        "fsdp.engine=fsdp1",
        "fsdp.offload=true",
        "fsdp.offload=true fsdp.strategy=replicate",
        "fsdp.strategy=replicate",
        "precision=bf16",
        "precision=fp16",
    ],
)
def test_other_layouts_and_precisions(kind, layout, job, by_peft):
    run, wanted = train(*job(kind, "fsdp.small_params=0", *layout.split())), [row["loss"] for row in by_peft(kind)[0]]
    assert run.losses == pytest.approx(wanted, rel=2e-2 if "precision" in layout else 1e-5)


@pytest.mark.wide
@pytest.mark.parametrize("kind", KINDS)
def test_an_ema_is_exported_and_a_text_encoder_is_adapted(kind, job, by_peft, tmp_path):
    encoder = "models.text_encoder.mode=lora", f"models.text_encoder.lora.kind={kind}", "models.text_encoder.lr=2e-2"
    run = train(*job(kind, "fsdp.small_params=0", f"models.unet.ema={DECAY}", *encoder))
    command("export", run.folder, "-o", tmp_path / "average", "export.merge_lora=true")
    command("export", run.folder, "-o", tmp_path / "last", "export.merge_lora=true", "export.ema=false")
    pipe, average, last = opened(run), reference.load(tmp_path / "average"), reference.load(tmp_path / "last")
    for name in ("unet", "text_encoder"):
        assert_weights(merged(getattr(pipe, name)), getattr(average, name).state_dict())
    with pytest.raises(AssertionError):
        assert_weights(average.unet.state_dict(), last.unet.state_dict())


@pytest.fixture
def dpo(job):
    def make(*arguments):
        kept = [each for each in job(*arguments) if not each.startswith(("+experiment", "models.text_", "models.vae"))]
        return ["+experiment=dpo", *kept, "fsdp.small_params=0", "task.beta=200"]

    return make


@pytest.mark.parametrize("kind", wide_but(["lokr"], KINDS))
def test_a_reference_is_the_policy_as_it_starts(kind, job, dpo, helper, tmp_path):
    """Then the loss of DPO is log 2. The second run starts from the first one's file."""
    others = (
        f"data.rejected_path={tiny.write_images(tmp_path / 'others', 14)}",
        f"models.unet.helper_lora.path={helper}",
    )
    first = train(*dpo(kind, "train.steps=2"), *others)
    start = f"models.unet.lora.path={first.folder / 'export' / KOHYA}", f"output_dir={tmp_path / 'second'}"
    second = train(*dpo("null", "train.steps=2", *start), *others, ranks=1)
    for run in (first, second):
        assert run.losses[0] == pytest.approx(math.log(2), abs=1e-4)
        assert run.losses[1] != pytest.approx(math.log(2), abs=1e-3)


@pytest.mark.parametrize("kind", wide_but(["lokr"], KINDS))
def test_plan_counts_what_peft_trains(kind, job, by_peft, helper, capsys):
    plan = planned(capsys, *job(kind, f"models.unet.helper_lora.path={helper}"), "devices=1")
    trained = [parameter.numel() for parameter in by_peft(kind)[1].parameters() if parameter.requires_grad]
    assert plan["checkpoint"] == pytest.approx(12 * sum(trained), abs=4 * len(trained))  # with Adam's two moments


def test_the_kind_of_a_checkpoint_cannot_change(job):
    train(*job("lora", "train.stop_at=1"), ranks=1)
    assert "lora.kind=lora" in train(*job("dora", "checkpoint.allow_changes=true"), ranks=1, status=2).output


# Files of other programs


def started(base, shared_settings, file, *settings):
    pipeline = open_pipeline(
        config_of(*shared_settings, "models.unet.mode=lora", f"models.unet.path={file}", *settings)
    )
    spec = pipeline.specs["unet"]
    return spec, loras.merged_by_peft(
        reference.load(base).unet, spec.peft_config(), loras.start_weights(pipeline)["unet"]
    )


def with_random_adapters(base, config):
    model = get_peft_model(reference.load(base).unet, config)
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        parameter.data += 0.3 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize(
    "config",
    [
        reference.peft_config("dora", TARGETS, 2, 6, use_rslora=True),
        reference.peft_config("loha", TARGETS, 2, 6, rank_pattern={"conv1": 3}),
        reference.peft_config("lokr", TARGETS, 2, 6, alpha_pattern={"attn1.to_q": 1}),
        LoKrConfig(r=1, alpha=3, target_modules=TARGETS, decompose_both=True, decompose_factor=4),
    ],
)
def test_a_folder_of_peft(config, base, shared_settings, tmp_path):
    (model := with_random_adapters(base, config)).save_pretrained(tmp_path)
    assert_weights(started(base, shared_settings, tmp_path)[1], merged(model.base_model.model))


def test_a_dora_of_lycoris_has_magnitudes_and_a_lora_becomes_a_dora(base, shared_settings, tmp_path):
    for kind in ("dora", "lora"):
        unet = with_random_adapters(base, reference.peft_config(kind, TARGETS, 2, 6)).base_model.model
        tensors = {}
        for path, layer in ((path, layer) for path, layer in unet.named_modules() if hasattr(layer, "base_layer")):
            own = {"lora_down.weight": layer.lora_A.default.weight, "lora_up.weight": layer.lora_B.default.weight}
            if kind == "dora":
                own["dora_scale"] = layer.lora_magnitude_vector.default.weight.view(-1, *[1] * (layer.weight.ndim - 1))
            own["alpha"] = torch.tensor(6.0)
            tensors |= {f"lycoris_{path.replace('.', '_')}.{key}": value.detach() for key, value in own.items()}
        save_file(tensors, file := tmp_path / f"{kind}.safetensors")
        spec, weights = started(base, shared_settings, file, "models.unet.lora.kind=dora")
        assert spec.peft_config().use_dora
        assert_weights(weights, merged(unet))


def test_a_lokr_of_two_whole_matrices_is_not_scaled(base, shared_settings, tmp_path):
    path, first, second = "mid_block.attentions.0.transformer_blocks.0.attn1.to_q", torch.randn(4, 4), torch.randn(2, 2)
    own = {"lokr_w1": first, "lokr_w2": second, "alpha": torch.tensor(1e10)}  # as some trainers write it
    save_file(
        {f"lora_unet_{path.replace('.', '_')}.{key}": t for key, t in own.items()}, file := tmp_path / "a.safetensors"
    )
    wanted = reference.load(base).unet.state_dict()
    wanted[f"{path}.weight"] += torch.kron(first, second)
    for settings in ([], ["models.unet.lora.rank=8", "models.unet.lora.alpha=2"]):
        spec, weights = started(base, shared_settings, file, *settings)
        assert spec.factor == 4
        assert_weights(weights, wanted)


def test_the_transposed_layers_of_gpt2(tmp_path):
    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 1, "vocab_size": 4, "bos_token_id": 0, "eos_token_id": 0}
    (model := transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))).save_pretrained(tmp_path)
    spec = open_spec("lm", path=str(tmp_path), mode="lora", lr=1, lora={"kind": "dora", "rank": 2})
    start = dict(spec.added_weights(spec.build_empty()))
    assert_weights(loras.merged_by_peft(model, spec.peft_config(), start), model.state_dict())
    trained, layer = (
        {key: own + 0.1 * torch.randn_like(own) for key, own in start.items()},
        "transformer.h.0.attn.c_attn",
    )
    found = spec.merge(f"{layer}.base_layer.weight", model.state_dict()[f"{layer}.weight"], trained)
    assert_weights(found, loras.merged_by_peft(model, spec.peft_config(), trained)[f"{layer}.weight"])
    with pytest.raises(InputError, match="none for Conv1D layers"):
        open_spec("lm", path=str(tmp_path), mode="lora", lr=1, lora={"kind": "lokr"})

    model.get_submodule(layer).weight.data[:, 0] = 0
    model.save_pretrained(tmp_path)
    spec = open_spec("lm", path=str(tmp_path), mode="lora", lr=1, lora={"kind": "dora"})
    with pytest.raises(InputError, match="has a row of zeros"):
        dict(spec.added_weights(spec.build_empty()))


def test_layers_that_peft_cannot_adapt_or_merge_are_named(tmp_path):
    sizes = {"num_stages": 1, "hidden_sizes": [4], "depths": [1]}
    transformers.ConvNextModel(transformers.ConvNextConfig(**sizes)).save_pretrained(tmp_path)

    def spec_with(**lora):
        return open_spec("net", path=str(tmp_path), mode="lora", lr=1, lora={"targets": ["dwconv"]} | lora)

    for lora in {"rank": 2}, {"rank": 4, "kind": "dora"}:
        with pytest.raises(InputError, match="a convolution in 4 groups"):
            spec_with(**lora)
    with pytest.raises(InputError, match="cannot be merged"):
        spec_with(rank=4).check_mergeable()
    spec_with(kind="lokr").check_mergeable()
    with pytest.raises(InputError, match="layernorm takes no adapter"):
        spec_with(targets=["layernorm"])


# A helper LoRA

HELPED = ("mid_block.attentions.0.transformer_blocks.0.attn1.to_q", "mid_block.resnets.0.conv1", "conv_out")


@pytest.fixture(scope="module")
def helper(base, tmp_path_factory):
    """Of rank 3 and alpha 6, on two layers that are also trained and one that is not."""
    unet, tensors = reference.load(base).unet, {}
    torch.manual_seed(1)
    for path in HELPED:
        outputs, *inputs = unet.get_submodule(path).weight.shape
        own = {"lora_down.weight": torch.randn(3, *inputs), "lora_up.weight": 0.05 * torch.randn(outputs, 3)}
        tensors |= {f"unet.{path}.{key}": tensor for key, tensor in (own | {"alpha": torch.tensor(6.0)}).items()}
    save_file(tensors, file := tmp_path_factory.mktemp("helper") / "helper.safetensors")
    return file


def helper_hooks(file):
    """At a scale of 0.5."""
    tensors = load_file(file) if file else None
    for path in HELPED if file else ():
        down, up = (tensors[f"unet.{path}.lora_{side}.weight"] for side in ("down", "up"))
        apply = nn.functional.linear if down.ndim == 2 else functools.partial(nn.functional.conv2d, padding=1)
        change = torch.einsum("or,r...->o...", up, down)
        yield path, lambda _, inputs, output, apply=apply, change=change: output + apply(inputs[0], change)


@pytest.mark.parametrize(("kind", "quantize"), [("dora", None), wide("lora", "nf4"), wide(None, None)])
def test_a_helper_is_in_the_loss_and_in_no_sample_or_export(
    kind, quantize, job, by_peft, helper, forked_ranks, tmp_path
):
    rows, unet = by_peft(kind, quantize, helper)
    settings = job(kind or "lora", "models.unet.helper_lora.scale=0.5", f"sample.every={STEPS}", "sample.steps=2")
    settings += [f"models.unet.quantize={quantize}"] * bool(quantize) + ["sample.prompts=[owl]"]
    settings += ["models.unet.mode=train", "models.unet.lr=1e-3"] * (not kind)
    train(*settings, f"models.unet.helper_lora.path={helper}", "train.stop_at=2", ranks=1)

    other = tmp_path / "other.safetensors"
    save_file({key: 2 * tensor for key, tensor in load_file(helper).items()}, other)
    refusal = train(*settings, f"models.unet.helper_lora.path={other}", ranks=1, status=2).output
    assert "models.unet.helper_lora.fingerprint" in refusal

    other.write_bytes(helper.read_bytes())  # where it is does not count
    run = train(
        *settings, f"models.unet.helper_lora.path={other}", "fsdp.small_params=0", "fsdp.activation_checkpointing=true"
    )
    assert_metrics(run, rows)
    assert rows[0]["loss"] != pytest.approx(by_peft(kind, quantize)[0][0]["loss"], rel=1e-2)
    if not quantize:
        assert_weights(merged(opened(run).unet), merged(unet))

    other.unlink()
    command("sample", run.folder, "-o", tmp_path / "later")
    (later,) = (tmp_path / "later").glob("*/grid.png")
    assert difference(Image.open(run.folder / f"samples/step-{STEPS:08d}.png"), Image.open(later)) <= 1


def test_where_a_helper_is_refused(shared_settings, base, helper, tmp_path):
    with pytest.raises(InputError, match="applies to a model that trains"):
        open_pipeline(config_of(*shared_settings, "models.unet.mode=frozen", f"models.unet.helper_lora.path={helper}"))
    with_random_adapters(base, reference.peft_config("loha", TARGETS, 2, 6)).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="is not a plain LoRA"):
        open_pipeline(config_of(*shared_settings, f"models.unet.helper_lora.path={tmp_path}"))
    config = config_of(
        "+experiment=nft",
        "pipeline=sd15",
        f"pipeline.path={base}",
        "data.path=shapes:rings",
        "task.rewards=[tests.support.rewards.redness]",
        f"models.unet.helper_lora.path={helper}",
    )
    with pytest.raises(InputError, match="trains on its own samples"):
        set_up_task(config, open_pipeline(config))
