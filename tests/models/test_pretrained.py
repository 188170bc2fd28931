"""Whatever `from_pretrained` loads, we load, and the export loads in the stock class again."""

import contextlib
import io
import json
import os
import pickle
import shutil

import diffusers
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.models.test_hub import DataHub, messages, serving
from tests.support.ranks import config_of
from tests.support.together import Entrant, Inputs, flow, normal, stock_loader, tokens, train_together
from trainer.errors import InputError
from trainer.families.base import open_pipeline
from trainer.models.spec import WeightReader
from trainer.models.weights import WeightFiles

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT, VISION = SIZES | {"vocab_size": 32}, SIZES | {"image_size": 8, "patch_size": 4}
IDS, PIXELS = Inputs({"input_ids": tokens()}), Inputs({"pixel_values": normal(3, 8, 8)})
NO_DROPOUT = {"attention_probs_dropout_prob": 0.0, "hidden_dropout_prob": 0.0}


def reads_old_format():
    """torch 2.16 no longer does, with `weights_only`."""
    torch.save({}, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    with contextlib.suppress(pickle.UnpicklingError):
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True) == {}
    return False


def pickle_weights(folder, stem, shards=1, rename=lambda name: name, **options):
    [file] = folder.glob("*.safetensors")
    tensors = {rename(name): tensor for name, tensor in load_file(file).items()}
    names = [f"{stem}-{n + 1:05d}-of-{shards:05d}.bin" for n in range(shards)] if shards > 1 else [f"{stem}.bin"]
    weight_map = {key: names[index % shards] for index, key in enumerate(tensors)}
    for name in names:
        torch.save({key: tensors[key].clone() for key in tensors if weight_map[key] == name}, folder / name, **options)
    if shards > 1:
        (folder / f"{stem}.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    file.unlink()


def old_attention_name(name):
    for new, old in {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}.items():
        name = name.replace(f".{new}.", f".{old}.")
    return name


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, t = tmp_path_factory.mktemp("models"), transformers
    torch.manual_seed(0)
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "head_dim": 8}
    t5 = t.T5ForConditionalGeneration(
        t.T5Config(vocab_size=32, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, dropout_rate=0.0)
    )
    t5.lm_head.weight = torch.nn.Parameter(torch.randn(32, 8))  # as in Flan-T5, whose config says that it is tied
    llava = t.LlavaConfig(
        vision_config=t.CLIPVisionConfig(**VISION), text_config=t.LlamaConfig(**TEXT), image_token_id=31
    )
    models = {
        "experts": t.Qwen3MoeForCausalLM(t.Qwen3MoeConfig(**TEXT, **experts, num_key_value_heads=2)),
        "split": t.NomicBertModel(t.NomicBertConfig(**TEXT, **NO_DROPOUT, head_dim=8)),
        "clip": t.CLIPModel(t.CLIPConfig(text_config=TEXT, vision_config=VISION, projection_dim=8)),
        "llava": t.LlavaForConditionalGeneration(llava),
        "bert": t.BertForMaskedLM(t.BertConfig(**TEXT, **NO_DROPOUT, max_position_embeddings=8)),
        "classifier": t.ViTForImageClassification(t.ViTConfig(**VISION, num_labels=5)),
        "untied": t5,
        "vae": diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2),
    }
    for name, model in models.items():
        model.save_pretrained(folder / name)
    shutil.copytree(folder / "bert", folder / "old_bert")
    shutil.copytree(folder / "experts", folder / "pickled_experts")
    old_bert = {"rename": lambda name: name.replace("LayerNorm.weight", "LayerNorm.gamma")}
    old_bert["_use_new_zipfile_serialization"] = not reads_old_format()
    pickle_weights(folder / "old_bert", "pytorch_model", **old_bert)
    pickle_weights(folder / "pickled_experts", "pytorch_model", shards=3)
    pickle_weights(folder / "vae", "diffusion_pytorch_model", rename=old_attention_name)
    return folder


def open_spec(name, **settings):
    return open_pipeline(config_of("+experiment=toy", "output_dir=unused", f"+models.{name}={flow(settings)}")).specs[
        name
    ]


def start_of(spec):
    model = spec.build_empty()
    reader = WeightReader(spec, model)
    return {name: reader.read(name) for name, _ in model.named_parameters()}


# The folder, the stock class, whether `_target_` names it, the inputs, and `args`.
CASES = {
    "experts": ("experts", "Qwen3MoeForCausalLM", False, IDS, {}),
    "pickled_experts": ("pickled_experts", "Qwen3MoeModel", True, IDS, {}),
    "split": ("split", "NomicBertModel", False, IDS, {}),
    "old_bert": ("old_bert", "BertForMaskedLM", False, IDS, {}),
    "untied": ("untied", "T5ForConditionalGeneration", False, Inputs(IDS.rows | {"decoder_input_ids": tokens(3)}), {}),
    "clip_vision": ("clip", "CLIPVisionModel", True, PIXELS, {}),
    "clip_text": ("clip", "CLIPTextModel", True, IDS, {}),
    "llava_vision": ("llava", "CLIPVisionModel", True, PIXELS, {}),
    "llava_text": ("llava", "LlamaForCausalLM", True, IDS, {}),
    "new_head": ("bert", "BertForSequenceClassification", True, IDS, {"num_labels": 3}),
    "other_head": ("classifier", "ViTForImageClassification", False, PIXELS, {"num_labels": 2}),
    "vae": ("vae", "AutoencoderKL", False, Inputs({"sample": normal(3, 8, 8)}), {}),
}


def stock_start(name, kind, path, args):
    if name.startswith("llava"):  # `from_pretrained` finds no weights for these
        whole = stock_loader(transformers.LlavaForConditionalGeneration)(path)
        if name == "llava_vision":
            return whole.model.vision_tower
        model = kind(whole.config.text_config)
        model.model, model.lm_head = whole.model.language_model, whole.lm_head
        return model
    return (
        kind.from_pretrained(path, **args, ignore_mismatched_sizes=True, use_kernels=False)
        if args
        else stock_loader(kind)(path)
    )


@pytest.fixture(scope="module")
def entrants(saved):
    entrants = {}
    for name, (folder, class_name, is_named, inputs, args) in CASES.items():
        kind = getattr(diffusers if name == "vae" else transformers, class_name)
        settings = {"path": saved / folder, "args": args} | (
            {"_target_": f"transformers.{class_name}"} if is_named else {}
        )
        model = stock_start(name, kind, saved / folder, args)
        if args:  # the head is random, and the library's is another draw
            start = start_of(open_spec(name, **settings))
            model.load_state_dict({k: v for k, v in start.items() if "classifier" in k or "pooler" in k}, strict=False)
        entrants[name] = Entrant(name, settings, model, inputs, stock_loader(kind))
    return entrants


@pytest.fixture(scope="module")
def run(entrants, tmp_path_factory):
    """With shards so small that tensors which are stored as one would land in different ones."""
    return train_together(entrants.values(), tmp_path_factory.mktemp("run"), "export.shard_megabytes=0.002")


@pytest.mark.parametrize("name", CASES)
def test_it_trains_as_in_plain_pytorch_and_loads_again(name, entrants, run):
    entrants[name].assert_matched(run)


@pytest.mark.parametrize("name", ["experts", "pickled_experts", "split", "old_bert", "untied"])
def test_the_export_has_the_names_and_shapes_of_the_base(name, saved, run):
    base = WeightFiles(saved / name, "model")
    assert WeightFiles(run.folder / "export" / name, "model").shapes == base.shapes
    assert open_spec("lm", path=saved / name).weights.fingerprint() == base.fingerprint()


@pytest.mark.parametrize("name", ["clip_vision", "llava_text", "new_head", "other_head"])
def test_an_export_of_another_class_is_a_base_by_its_path_alone(name, entrants, run):
    spec = open_spec("again", path=run.folder / "export" / name)
    assert not spec.notices()
    torch.testing.assert_close(start_of(spec), dict(entrants[name].model.named_parameters()))


def test_a_new_head_is_announced_and_starts_as_the_librarys_does(saved, run):
    assert " ".join(run.output.split()).count("newly initialised") == 2
    settings = {"path": saved / "bert", "_target_": "transformers.AutoModelForTokenClassification"}
    spec = open_spec("tagger", **settings, args={"num_labels": 400, "initializer_range": 0.5})
    assert "classifier.weight, classifier.bias" in spec.notices()[0]
    assert start_of(spec)["classifier.weight"].std() == pytest.approx(0.5, rel=0.05)
    assert not start_of(spec)["classifier.bias"].any()


@pytest.mark.smoke
def test_layers_that_args_leave_out_are_not_exported(saved):
    names = open_spec("short", path=saved / "bert", args={"num_hidden_layers": 1}).weights.shapes
    assert [any(f".layer.{number}." in name for name in names) for number in (0, 1)] == [True, False]


def test_the_export_has_every_file_of_a_tokenizer(saved, tmp_path):
    """Those of Whisper, Marian and an older processor, beside a trainer's own file."""
    base = shutil.copytree(saved / "bert", tmp_path / "base")
    wanted = {"normalizer.json", "source.spm", "target_vocab.json", "chat_template.json"}
    for name in (*wanted, "trainer_state.json"):
        (base / name).write_text("{}")
    (export := tmp_path / "export").mkdir()
    open_spec("lm", path=base).export_config(export, torch.float32)
    assert {file.name for file in export.iterdir()} == {"config.json", *wanted}


def test_args_can_widen_a_diffusers_model(saved):
    start = start_of(open_spec("vae", path=saved / "vae", args={"in_channels": 5, "ignore_mismatched_sizes": True}))
    stock = diffusers.AutoencoderKL.from_pretrained(saved / "vae").state_dict()
    assert start.pop("encoder.conv_in.weight").shape == (8, 5, 3, 3)
    torch.testing.assert_close(start, {name: stock[name] for name in start})


def test_a_rank_reads_only_its_own_experts(saved, monkeypatch):
    weights, names, read = open_spec("lm", path=saved / "experts").weights, [], WeightFiles.read
    monkeypatch.setattr(WeightFiles, "read", lambda self, name, rows=None: names.append(name) or read(self, name, rows))
    assert weights.read("model.layers.0.mlp.experts.gate_up_proj", slice(2, 3)).shape == (1, 16, 16)
    assert sorted(names) == [f"model.layers.0.mlp.experts.2.{part}_proj.weight" for part in ("gate", "up")]


def test_the_hub_gives_pickles_only_where_it_has_no_safetensors(saved, tmp_path):
    DataHub.folder = tmp_path / "served"
    program = """
from trainer.models.hub import Location
folder = Location("path", "someone/images").fetch_weights("data", "model", None)
print(*sorted(file.suffix for file in folder.iterdir() if file.suffix != ".json"))
"""
    with serving(DataHub) as port:
        shutil.copytree(saved / "pickled_experts", DataHub.folder / "data")
        assert messages(port, tmp_path / "first", program=program) == [".bin .bin .bin"]
        shutil.copy(saved / "experts" / "model.safetensors", DataHub.folder / "data")
        assert messages(port, tmp_path / "second", program=program) == [".safetensors"]


@pytest.mark.skipif(reads_old_format(), reason="this torch reads it")
def test_a_format_that_torch_no_longer_reads_is_named(saved, tmp_path):
    shutil.copytree(saved / "bert", tmp_path / "old")
    pickle_weights(tmp_path / "old", "pytorch_model", _use_new_zipfile_serialization=False)
    with pytest.raises(InputError, match=r"from before torch 1\.6"):
        start_of(open_spec("net", path=tmp_path / "old"))


def without(name):
    def damage(folder):
        tensors = load_file(folder / "model.safetensors")
        save_file({key: tensor for key, tensor in tensors.items() if name not in key}, folder / "model.safetensors")

    return damage


def pickled(content):
    def damage(folder):
        (folder / "model.safetensors").unlink()
        torch.save(content, folder / "pytorch_model.bin")

    return damage


def cut_short(folder):
    pickle_weights(folder, "pytorch_model")
    os.truncate(folder / "pytorch_model.bin", 5000)


def configured(**changes):
    def damage(folder):
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))

    return damage


@pytest.mark.parametrize(
    ("folder", "damage", "settings", "words"),
    [
        ("bert", without("layer.1.output"), {}, "it lacks bert.encoder.layer.1.output"),
        ("experts", without("experts.1.up_proj"), {}, "gate_up_proj cannot be made from"),
        ("experts", without("experts.1."), {}, "does not fit its config"),
        ("bert", pickled({"weight": Inputs({})}), {}, "holds Python objects besides tensors"),
        ("bert", pickled([1, 2]), {}, "is not a state dict"),
        ("bert", cut_short, {}, "is not a whole file"),
        ("bert", configured(quantization_config={"quant_method": "fp8"}), {}, "holds quantised weights"),
        ("bert", configured(hidden_size="wide"), {}, "has no valid config"),
        ("bert", None, {"args": {"num_lables": 3}}, "Did you mean 'num_labels'"),
        ("bert", None, {"args": {"vocab_size": 40}}, "args.ignore_mismatched_sizes=true"),
        ("bert", None, {"args": {"dtype": "float16"}}, "takes no dtype"),
        ("vae", None, {"args": {"in_chanels": 3}}, "Did you mean 'in_channels'"),
        ("bert", None, {"_target_": "transformers.GPT2Model"}, "does not fit GPT2Model"),
    ],
)
def test_what_does_not_fit_is_refused(folder, damage, settings, words, saved, tmp_path):
    shutil.copytree(saved / folder, tmp_path / "copy")
    if damage:
        damage(tmp_path / "copy")
    with pytest.raises(InputError, match=words):
        start_of(open_spec("net", path=tmp_path / "copy", **settings))
