"""`models.<name>.parts`, against plain PyTorch with PEFT."""

from dataclasses import dataclass

import pytest
import torch
import yaml
from diffusers.training_utils import EMAModel
from peft import PeftModel
from safetensors.torch import load_file, load_model, save_model
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

from tests.support import loras, reference, toys
from tests.support.compare import assert_close, assert_metrics
from tests.support.marks import wide
from tests.support.ranks import command, config_of, run_job, train
from trainer import InputError, Task
from trainer.cli.job import Job
from trainer.config.compose import compose
from trainer.config.overrides import parse
from trainer.errors import TRUST_CODE
from trainer.families.base import open_pipeline
from trainer.models.settings import PartConfig
from trainer.models.spec import apply_parts, part_of

TOKENS = torch.randint(11, (10, 5), generator=torch.Generator().manual_seed(0))
LORA = {"rank": 2, "alpha": 6}
MODELS = {
    "attention": {"mode": "frozen", "parts": {"attention": {"match": ["self_attn"], "mode": "train"}}},
    "body": {"mode": "train", "parts": {"embeddings": {"match": ["embed_tokens"], "mode": "frozen"}}},
    "headed": {
        "mode": "lora",
        "ema": 0.25,
        "lora": LORA | {"targets": ["layers.1.*.[qv]_proj"]},
        "parts": {"head": {"match": ["lm_head", "model.norm", "q_proj.bias"], "mode": "train"}},
    },
    "partly": {
        "mode": "frozen",
        "lora": LORA,
        "parts": {"mlp": {"match": ["layers.0.mlp"], "mode": "lora"}, "tied": {"match": ["lm_head"], "mode": "train"}},
    },
}
ADAPTED = {
    "headed": ["layers.1.self_attn.q_proj", "layers.1.self_attn.v_proj"],
    "partly": [f"layers.0.mlp.{layer}_proj" for layer in ("gate", "up", "down")],
}
IS_TRAINED = {
    "attention": lambda name: ".self_attn." in name,
    "body": lambda name: "embed_tokens" not in name,
    "headed": lambda name: (
        "lora_" in name or name.startswith(("lm_head", "model.norm")) or ("q_proj" in name and name.endswith("bias"))
    ),
    "partly": lambda name: "lora_" in name or "embed_tokens" in name,
}


def next_token_loss(models, tokens):
    logits = [models[name](tokens[:, :-1], use_cache=False).logits for name in MODELS]
    return sum(nn.functional.cross_entropy(each.mT, tokens[:, 1:], reduction="none").mean(1) for each in logits)


@dataclass
class NextToken(Task):
    def dataset(self):
        return TOKENS

    def prepare(self, example, draws):
        return {"tokens": example}

    def loss(self, models, batch, phase):
        return next_token_loss(models, batch["tokens"])


def llama(name):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=11, attention_bias=True, tie_word_embeddings=name != "headed", **sizes)
    return reference.seeded(name, lambda: LlamaForCausalLM(config))


def composed(folder, models, *settings):
    (folder / "experiment").mkdir(exist_ok=True)
    experiment = {
        "defaults": [{"override /pipeline": "none"}],
        "task": {"_target_": "tests.models.test_parts.NextToken"},
        "models": {name: own | {"path": str(folder / name), "lr": 1e-2} for name, own in models.items()},
        "output_dir": str(folder / "run"),
        "backend": {"name": "cpu", "shared_memory": False},
        "data": {"workers": 0},
        "optimizer": {"eps": reference.EPS},
        "schedule": {"name": "cosine", "warmup_steps": 3},
        "train": {"steps": 5, "batch_size": 4, "max_grad_norm": reference.MAX_NORM},
    }
    (folder / "experiment" / "parts.yaml").write_text(
        "# @package _global_\n" + yaml.safe_dump(experiment, sort_keys=False)
    )
    return compose([parse(setting) for setting in ("+experiment=parts", *settings)], [folder])


@pytest.mark.parametrize("engine", ["fsdp2", wide("fsdp1")])
def test_parts_train_resume_and_export_as_in_plain_pytorch(engine, tmp_path):
    models = {name: llama(name) for name in MODELS}
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
        if name in ADAPTED:
            reference.add_lora(name, model, ADAPTED[name], **LORA)
        for path, parameter in model.named_parameters():
            parameter.requires_grad_(IS_TRAINED[name](path))
    averaged = [parameter for parameter in models["headed"].parameters() if parameter.requires_grad]
    average = EMAModel(averaged, decay=0.25)
    phase = list(models), lambda positions, indices: next_token_loss(models, TOKENS[indices]).mean()
    rates, steps = dict.fromkeys(models, 1e-2), reference.batches(10, 4, 5)
    rows = reference.fit(models, rates, [phase], steps, after_step=lambda: average.step(averaged))
    average.copy_to(averaged)

    run_job(Job(composed(tmp_path, MODELS, "train.stop_at=3", f"fsdp.engine={engine}")), 2)
    reordered = dict(MODELS)
    reordered["partly"] = MODELS["partly"] | {"parts": dict(reversed(MODELS["partly"]["parts"].items()))}
    assert "models.partly.parts cannot change" in run_job(Job(composed(tmp_path, reordered)), 1, status=2).output
    run = run_job(Job(composed(tmp_path, MODELS, f"fsdp.engine={engine}")), 3)
    assert_metrics(run, rows)

    export = run.folder / "export"
    command("export", run.folder, TRUST_CODE, "export.merge_lora=true", "-o", tmp_path / "merged")
    for name, model in models.items():
        found = [LlamaForCausalLM.from_pretrained(tmp_path / "merged" / name)]
        if name in ADAPTED:
            found.append(
                PeftModel.from_pretrained(LlamaForCausalLM.from_pretrained(tmp_path / name), export / f"{name}_lora")
            )
        else:
            assert_close(LlamaForCausalLM.from_pretrained(export / name), model)
        for each in found:
            torch.testing.assert_close(each(TOKENS).logits, model(TOKENS).logits, atol=2e-5, rtol=0)
    assert PeftModel.from_pretrained(llama("headed"), export / "headed_lora").modules_to_save == {"lm_head"}

    # The head comes back with the adapter, unless nothing would train or save it.
    start = f"models.headed.lora.path={export}"
    added = loras.start_weights(open_pipeline(composed(tmp_path, MODELS, start)))["headed"]
    wanted = {name: p.detach() for name, p in models["headed"].named_parameters() if p.requires_grad}
    torch.testing.assert_close(added, wanted, atol=2e-5, rtol=0)
    with pytest.raises(InputError, match=r"also holds trained weights: lm_head\.weight"):
        loras.start_weights(
            open_pipeline(composed(tmp_path, MODELS, start, "models.headed.parts.head.match=model.norm"))
        )


def normalised():
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))


def test_batch_statistics_are_exported_with_the_adapter_and_dropout_applies(toy, tmp_path):
    models = toys.start() | {"first": reference.seeded("first", normalised)}
    (tmp_path / "base").mkdir()
    save_model(models["first"], tmp_path / "base" / "model.safetensors")
    reference.add_lora("first", models["first"], ["0", "2"], 16, 16)
    phase = ["first", "last"], lambda positions, indices: toys.regression_loss(models, toys.POINTS[indices]).mean()
    rows = reference.fit(models, {"first": 1e-2, "last": 1e-2}, [phase], reference.batches(10, 5, 6))
    own = "_target_=tests.models.test_parts.normalised", f"path={tmp_path / 'base'}", "mode=lora"
    settings = *toy, "train.batch_size=5", *(f"models.first.{setting}" for setting in own)
    run = train(*settings, ranks=1)
    assert_metrics(run, rows)
    command("export", run.folder, TRUST_CODE, "export.merge_lora=true", "-o", tmp_path / "merged")
    load_model(merged := normalised(), tmp_path / "merged" / "first" / "model.safetensors")
    adapted = PeftModel.from_pretrained(reference.seeded("first", normalised), run.folder / "export" / "first_lora")
    for model in (merged, adapted):
        torch.testing.assert_close(model.eval()(toys.POINTS), models["first"].eval()(toys.POINTS), atol=1e-4, rtol=0)

    # B starts at zero, so dropout shows from the second step.
    dropped = train(*settings, "models.first.lora.dropout=0.5", f"output_dir={tmp_path / 'dropped'}", ranks=1)
    assert dropped.losses[0] == run.losses[0]
    assert dropped.losses[1] != run.losses[1]


@pytest.mark.smoke
def test_a_trained_part_of_a_diffusers_model_goes_to_a_peft_folder(quick, base, images, tmp_path):
    pipe = reference.load(base)
    reference.add_lora("unet", pipe.unet, ["to_q", "to_k", "to_v", "to_out.0"], 16, 16)
    pipe.unet.conv_out.requires_grad_(True)
    pixels, captions = reference.read_folder(images)

    def loss(positions, indices):
        return reference.diffusion_loss(pipe, pixels[indices], [captions[i] for i in indices], positions)

    rows = reference.fit(reference.modules_of(pipe), {"unet": 1e-2}, [(["unet"], loss)], reference.batches(13, 6, 2))
    parts = "models.unet.parts={out: {match: [conv_out], mode: train}, mid: {match: [mid_block], lr: 1e-2}}"
    settings = *quick, "roles.denoiser=lora", "roles.text_encoders=frozen", "models.unet.lr=1e-2", "train.steps=2"
    run = train(*settings, parts, ranks=1)
    assert run.losses == pytest.approx([row["loss"] for row in rows], abs=1e-5)
    assert "no lora_kohya.safetensors" in run.output
    assert not list((run.folder / "export").glob("*.safetensors"))
    assert "base_model.model.conv_out.weight" in load_file(run.folder / "export/unet_lora/adapter_model.safetensors")
    exec("\n".join(line.strip() for line in run.output.partition("Load the model with:")[2].splitlines()), scope := {})
    inputs = torch.randn(1, 4, 4, 4), 5, torch.randn(1, 3, 8)
    torch.testing.assert_close(scope["pipe"].unet(*inputs).sample, pipe.unet(*inputs).sample, atol=1e-4, rtol=0)

    swapped = "models.unet.parts={mid: {match: [mid_block], lr: 1e-2}, out: {match: [conv_out], mode: train}}"
    assert "models.unet.order of parts" in train(*settings, swapped, ranks=1, status=2).output


@pytest.mark.parametrize(
    "settings",
    [
        [
            "models.unet.parts.b.match=[attn1,layers.[0-3]]",
            "models.unet.parts.a.match=x",
            "models.unet.parts.b.lr=1e-3",
            "models.unet.parts.a.mode=frozen",
        ],
        [
            "+models.unet.parts.b={match: [attn1, 'layers.[0-3]'], lr: 1e-3}",
            "+models.unet.parts.a.match=[x]",
            "++models.unet.parts.a.mode=frozen",
        ],
        ["models.unet.parts={b: {match: [attn1, 'layers.[0-3]'], lr: 1e-3}, a: {match: [x], mode: frozen}}"],
        ["models.unet={parts: {b: {match: [attn1, 'layers.[0-3]'], lr: 1e-3}, a: {match: [x], mode: frozen}}}"],
    ],
)
def test_parts_on_the_command_line(settings):
    assert list(config_of("+experiment=sd_unet_te", *settings).models["unet"].parts.items()) == [
        ("b", PartConfig(["attn1", "layers.[0-3]"], lr=1e-3)),
        ("a", PartConfig(["x"], "frozen")),
    ]


def test_a_lora_part_of_a_frozen_model_has_the_rate_of_a_lora():
    settings = "+experiment=sd_unet_te", "pipeline=sd15", "models.vae.parts.a={match: [decoder], mode: lora}"
    vae = config_of(*settings, "+models.new._target_=a.B", "+models.new.parts.a={match: [x], lr: 1}").models["vae"]
    assert (vae.mode, vae.lr) == ("lora", 1e-4)
    assert [part_of(vae.parts, f"{half}.conv_in.weight").mode for half in ("encoder", "decoder")] == ["frozen", "lora"]


def test_an_adapter_is_in_the_parts_of_its_layer():
    parts = {"all": PartConfig(["to_q.weight"], lr=1, weight_decay=0), "up": PartConfig(["lora_B"], lr=2)}
    found = [part_of(parts, f"attn.to_q.lora_{side}.default.weight") for side in "AB"]
    assert [(part.lr, part.weight_decay) for part in found] == [(1, 0), (2, 0)]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["parts.a.mtch=x"], "Did you mean 'models.unet.parts.a.match'"),
        (["parts={a: {match: [x], mde: train}}"], "Did you mean 'models.unet.parts.a.mode'"),
        (["prts.a.lr=1"], "Did you mean 'models.unet.parts.a.lr'"),
        (["parts.a={match: [x], mode: frozn}"], "Did you mean 'frozen'"),
        (["parts.a={match: x, mode: frozen}"], "models.unet.parts.a"),
        (["parts.a=attn1"], "is not valid. Write"),
        (["parts.a.mode=train"], "models.unet.parts.a.match.*a list that is not empty"),
        (["parts.a.match=attn1"], "changes nothing"),
        (["parts.a={match: [atn1], mode: frozen}"], "'atn1' matches no module with parameters. Did you mean 'attn1'"),
        (["parts.a={match: [atn1], mode: lora}"], "'atn1' matches no module"),
        (["parts.a={match: ['*'], mode: frozen}"], "leave nothing of unet to train"),
        (["parts.a={match: [norm1], mode: lora}"], "the part has no layer"),
        (["mode=lora", "parts.a={match: [lora_A], mode: frozen}"], "'lora_A' matches no module"),
        (["mode=lora", "parts.a={match: [conv_out], lr: 1}"], "nothing in it is trained"),
        (["mode=lora", "parts.a={match: [mid_block], mode: frozen}"], "No layer of unet is left"),
        (["mode=lora", "lora.targets=up_blocks.*.to_q"], "no layer is named"),
        (["mode=lora", "lora.dropout=1"], "at most 0.99"),
    ],
)
def test_a_wrong_part_is_named(settings, words, shared_settings):
    def build():
        config = config_of(*shared_settings, *(f"models.unet.{setting}" for setting in settings))
        apply_parts("unet", open_pipeline(config).specs["unet"].build_empty(), config.models["unet"].parts)

    with pytest.raises(InputError, match=words):
        build()


def test_a_typo_in_yaml_is_named(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'match'"):
        composed(tmp_path, {"a": {"mode": "train", "parts": {"b": {"mtch": ["x"]}}}})
