"""Whatever a constructor does with its parameters, the model trains as in plain PyTorch, or is refused by name."""

import functools
import json

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import GPT2Config, GPT2LMHeadModel

from tests.models import awkward
from tests.support import reference
from tests.support.ranks import command, config_of, train
from tests.support.together import (
    Entrant,
    Inputs,
    normal,
    per_sample_loss,
    settings_for,
    state_loader,
    stock_loader,
    tokens,
    train_together,
)
from trainer.errors import InputError
from trainer.families.base import open_pipeline

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
POINTS = Inputs({"_": normal(3)})
NEW = ("spectral", "hooked_spectral", "weight_normed", "hooked_weight_normed", "called_once", "Mixed", "Derived")


def entrant(name, builder, model=None, **settings):
    build = functools.partial(getattr(awkward, builder), **settings.get("args", {}))
    model = reference.seeded(name, build) if model is None else model
    return Entrant(name, {"_target_": f"{awkward.__name__}.{builder}", **settings}, model, POINTS, state_loader(build))


@pytest.fixture(scope="module")
def entrants(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    torch.save(awkward.stack().state_dict(), file := folder / "stack.pt")
    save_file((spectral := awkward.spectral()).state_dict(), folder / "model.safetensors")
    torch.save(awkward.hooked_weight_normed().state_dict(), old := folder / "old_names.pth")
    (normed := awkward.weight_normed()).load_state_dict(torch.load(old))
    GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=2, attn_pdrop=0)).save_pretrained(
        folder / "lm"
    )
    loads = {"_target_": "transformers.GPT2LMHeadModel.from_pretrained"}
    loads["args"] = {"pretrained_model_name_or_path": folder / "lm"}
    language_model = stock_loader(GPT2LMHeadModel)(folder / "lm")
    listed = [
        *(entrant(builder.lower(), builder) for builder in NEW),
        entrant("from_folder", "spectral", spectral, path=folder),
        entrant("from_old_names", "weight_normed", normed, path=old),
        entrant("loading", "from_file", args={"file": file}),
        entrant("loading_frozen", "from_file", awkward.from_file(file).requires_grad_(False), args={"file": file}),
        Entrant("stock", loads, language_model, Inputs({"input_ids": tokens()}), stock_loader(GPT2LMHeadModel)),
    ]
    return {entrant.name: entrant for entrant in listed}


@pytest.fixture(scope="module")
def run(entrants, tmp_path_factory):
    return train_together(entrants.values(), tmp_path_factory.mktemp("run"))


@pytest.mark.parametrize(
    "name", [*map(str.lower, NEW), "from_folder", "from_old_names", "loading", "loading_frozen", "stock"]
)
def test_it_trains_as_in_plain_pytorch(name, entrants, run):
    entrants[name].assert_matched(run)


def test_the_export_keeps_scalars_and_integers(run):
    exported = load_file(run.folder / "export" / "mixed" / "model.safetensors")
    assert exported["scale"].shape == ()
    assert exported["order"].dtype == torch.int64


def test_they_train_in_bf16(entrants, tmp_path):
    chosen = [entrants[name.lower()] for name in NEW]
    run = train_together(chosen, tmp_path, "precision=bf16")
    assert max(entrant.loss_gap(entrant.losses_in(run)) for entrant in chosen) < 0.05


def test_plan_builds_them_all(entrants, tmp_path, capsys):
    command("plan", *settings_for(entrants.values(), tmp_path), "--json")
    assert json.loads(capsys.readouterr().out)["models"].keys() == entrants.keys()


def test_a_function_that_loads_weights_takes_a_lora_and_is_fingerprinted(tmp_path):
    torch.save(awkward.stack().state_dict(), file := tmp_path / "stack.pt")
    adapted = entrant("net", "from_file", args={"file": file}, mode="lora", lr=0.5)
    settings = settings_for([adapted], tmp_path)
    run = train(*settings)
    exported = PeftModel.from_pretrained(awkward.from_file(file), run.folder / "export" / "net_lora")
    assert run.losses[0] == pytest.approx(adapted.losses[0])
    longer = train(*settings, "train.steps=4")
    assert longer.losses[3] == pytest.approx(per_sample_loss(exported, POINTS, POINTS.rows).mean().item())
    assert longer.losses[3] < run.losses[0]

    torch.save(awkward.stack().state_dict(), file)
    assert "not the one that this run was trained with" in train(*settings, "train.steps=5", status=2).output


def spec_of(builder, mode="train"):
    model = f"+models.net={{_target_: {awkward.__name__}.{builder}, mode: {mode}, lr: 0.1}}"
    return open_pipeline(config_of("+experiment=toy", "output_dir=unused", model)).specs["net"]


@pytest.mark.parametrize(
    ("builder", "mode", "words"),
    [
        ("lazy", "train", "models.net: LazyLinear: weight belongs to a lazy module"),
        ("complex_valued", "train", "weight is complex"),
        ("hooked", "train", "weight has a gradient hook"),
        ("intercepting", "train", "whose __torch_function__ would be lost"),
        ("Mixed", "lora", "is a new module"),
    ],
)
def test_what_cannot_work_is_named(builder, mode, words):
    with pytest.raises(InputError, match=words):
        spec_of(builder, mode)


def test_a_view_of_a_parameter_cannot_go_stale_unnoticed():
    with pytest.raises(InputError, match="Viewing: transposed is a plain attribute"):
        spec_of("Viewing").build_empty()(torch.ones(1, 3))


def test_only_a_constructor_that_needs_values_gets_them(monkeypatch):
    devices = []
    monkeypatch.setattr(torch.nn.Linear, "reset_parameters", lambda layer: devices.append(layer.weight.device.type))
    spec_of("Mixed")
    spec_of("hooked_weight_normed")
    assert set(devices) == {"meta"}
