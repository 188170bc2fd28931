"""Textual inversion, against stock pipelines whose embedding tables have grown by the new rows."""

import json
import re
import shutil

import pytest
import torch
from diffusers import DiffusionPipeline
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils.parametrize import register_parametrization

from tests.support import families, loras, reference, tiny
from tests.support.compare import assert_metrics, difference
from tests.support.marks import wide
from tests.support.ranks import command, config_of, sample, train
from trainer.config.unused import why_unused
from trainer.errors import InputError
from trainer.families.base import open_pipeline
from trainer.training.assembly import set_up_task

WORDS = {"<toy>": "red dog", "<hat>": "owl"}
TOKENS = "pipeline.new_tokens=[<toy>,<hat>]", "pipeline.token_init=[red dog,owl]"
KEYS = {"sd15": [None], "sdxl": ["clip_l", "clip_g"], "flux": ["clip_l", "t5xxl"]}
PROMPT, RATE, STEPS = "<toy> cat <hat>", 5e-2, 4
SAMPLING = f"sample.prompts={PROMPT}", "sample.per_prompt=1", "sample.steps=3", "sample.guidance=4"


@pytest.fixture(scope="module")
def data(images, tmp_path_factory):
    """Some captions have no new token."""
    folder = shutil.copytree(images, tmp_path_factory.mktemp("tokens") / "data")
    for index, file in enumerate(sorted(folder.glob("*.txt"))):
        file.write_text(("<toy> {}", "{} <hat>", "{}", "<hat> <toy>")[index % 4].format(file.read_text()[:3]))
    return folder


def save_family(name, folder):
    torch.manual_seed(0)
    families.FAMILIES[name][0]().save_pretrained(folder)
    # As in the published CLIPs, whose pooled output is then that of the highest id.
    for file in folder.glob("text_encoder*/config.json"):
        if (config := json.loads(file.read_text()))["model_type"] != "t5":
            file.write_text(json.dumps(config | {"eos_token_id": 2}))
    return folder


def settings_for(shared, *more, name="sd15"):
    kept = [setting for setting in shared if not setting.startswith(("+experiment", "pipeline=", "models"))]
    t5 = [f"pipeline.t5_tokens={families.T5_TOKENS}"] * (name == "flux")
    own = f"pipeline={name}", *t5, f"models.new_tokens.lr={RATE}", f"train.steps={STEPS}"
    return "+experiment=textual_inversion", *kept, *own, *TOKENS, *more


class NewRows(nn.Module):
    """The last rows of a table, as the only ones that are trained."""

    def __init__(self, rows):
        super().__init__()
        self.rows = nn.Parameter(rows.clone())

    def forward(self, table):
        return torch.cat([table[: -len(self.rows)], self.rows])


def add_tokens(pipe):
    """A token has a vector for each token of its word in the first tokenizer. Returns each encoder's new rows."""
    counts = {name: len(pipe.tokenizer.tokenize(word)) for name, word in WORDS.items()}
    added = nn.ModuleList()
    for ending in (ending for ending in ("", "_2") if hasattr(pipe, f"tokenizer{ending}")):
        tokenizer, encoder = getattr(pipe, f"tokenizer{ending}"), getattr(pipe, f"text_encoder{ending}")
        for name, word in WORDS.items():
            ids = (tokenizer(word, add_special_tokens=False).input_ids * counts[name])[: counts[name]]
            pipe.load_textual_inversion(encoder.get_input_embeddings().weight[ids], name, tokenizer, encoder)
        getattr(encoder, "text_model", encoder).eos_token_id = tokenizer.eos_token_id
        table = getattr(getattr(encoder, "encoder", None), "embed_tokens", encoder.get_input_embeddings())
        added.append(NewRows(table.weight.requires_grad_(False)[-sum(counts.values()) :]))
        register_parametrization(table, "weight", added[-1])
    return added, list(counts.values())


def fit(name, folder, data, adapted=()):
    pipe, (pixels, captions) = reference.load(folder, kind=DiffusionPipeline), reference.read_folder(data)
    for model in adapted:
        reference.add_lora(model, getattr(pipe, model), ["to_q", "q_proj"], 2, 2)
    trained = {
        model: nn.ParameterList(p for p in getattr(pipe, model).parameters() if p.requires_grad) for model in adapted
    }
    trained["new_tokens"], counts = add_tokens(pipe)

    def loss(positions, indices):
        return families.FAMILIES[name][1](pipe, pixels[indices], [captions[i] for i in indices], positions)

    rows = reference.fit(
        trained, dict.fromkeys(trained, RATE), [(list(trained), loss)], reference.batches(13, 6, STEPS)
    )
    files = {
        token: {
            key or token: own.rows.split(counts)[at] for key, own in zip(KEYS[name], trained["new_tokens"], strict=True)
        }
        for at, token in enumerate(WORDS)
    }
    return reference.Result(rows, pipe), files


def files_in(export):
    return {token: load_file(export / "embeddings" / f"{token.strip('<>')}.safetensors") for token in WORDS}


def draw(pipe, output_type="pil"):
    options = {"max_sequence_length": families.T5_TOKENS} if hasattr(pipe, "transformer") else {}
    options |= {"height": tiny.SIDE, "width": tiny.SIDE, "num_inference_steps": 3, "guidance_scale": 4.0}
    return pipe(PROMPT, generator=torch.Generator().manual_seed(0), output_type=output_type, **options).images[0]


def load_as_the_card_says(export, base):
    code = re.search(r"```python\n(.*)```", (export / "README.md").read_text(), re.DOTALL)[1]
    exec(code.replace("THIS_FOLDER", str(export)).replace("THE_BASE_MODEL", str(base)), names := {})
    return names["pipe"]


SHARDED = "fsdp.small_params=0", "fsdp.unit_params=0", "fsdp.activation_checkpointing=true"


@pytest.mark.parametrize(
    ("name", "adapted", "layout"),
    [
        ("sd15", (), ()),
        ("sdxl", ("unet", "text_encoder_2"), SHARDED),
        wide("flux", (), SHARDED),
        wide("sd15", ("unet", "text_encoder"), ("fsdp.engine=fsdp1", "fsdp.small_params=0")),
        wide("flux", ("transformer",), ("fsdp.strategy=replicate", "train.micro_batch_size=1")),
    ],
)
def test_parity_resume_export_and_samples(name, adapted, layout, settings, data, tmp_path):
    base = save_family(name, tmp_path / "base")
    own = [f"pipeline.path={base}", f"data.path={data}", "export.every_checkpoint=true"]
    for model in adapted:
        lora = "mode=lora", f"lr={RATE}", "lora.rank=2", f"lora.targets=[{'q_proj' if 'text' in model else 'to_q'}]"
        own += [f"models.{model}.{setting}" for setting in lora]
    settings = settings_for(settings, *own, name=name)
    first = train(*settings, "train.stop_at=2", "data.cache=true", ranks=1)
    assert "text_encoder cannot be cached" in first.output
    run = train(*settings, *layout)
    assert "warning" not in run.output

    (expected, files), export = fit(name, base, data, adapted), run.folder / "export"
    assert_metrics(run, expected.rows)
    torch.testing.assert_close(files_in(export), files, atol=1e-4, rtol=0)
    torch.testing.assert_close(files_in(run.folder / f"loras/step-{STEPS:08d}"), files_in(export), atol=0, rtol=0)
    assert (export / loras.KOHYA).exists() == bool(adapted)
    assert not (export / "model_index.json").exists()

    [image] = sample(run, *SAMPLING, ranks=1)
    assert difference(image, draw(expected.pipe)) <= 1
    # Two steps change a tiny model's image by less than one level of a PNG.
    wanted, earlier = draw(expected.pipe, "pt"), run.folder / "loras/step-00000002"
    gap, other = ((draw(load_as_the_card_says(own, base), "pt") - wanted).abs().max() for own in (export, earlier))
    assert gap < min(1e-4, other / 20)

    from_words = [setting for setting in settings if "lora." not in setting]
    from_words += [f"models.{model}.path={export / loras.KOHYA}" for model in adapted]
    warnings = open_pipeline(config_of(*from_words)).warnings()
    assert [f"new_tokens.path={export}" in warning for warning in warnings] == [True] * bool(adapted)
    again = open_pipeline(config_of(*from_words, "pipeline.token_vectors=5", f"models.new_tokens.path={export}"))
    assert "start from models.new_tokens.path" in why_unused(again.config, "pipeline.token_vectors")
    assert again.warnings() == []
    tokens = again.prompt_encoder.new_tokens
    torch.testing.assert_close(list(tokens.files(tokens.start_vectors()).values()), list(files_in(export).values()))


@pytest.mark.wide
def test_beside_whole_models_in_bf16_and_then_frozen(quick, base, data, tmp_path):
    """Under DreamBooth, with an average. A second run keeps the tokens of the first as they are."""
    kept = [setting for setting in quick if not setting.startswith("+experiment")]
    own = "+experiment=dreambooth", *kept, *TOKENS, f"data.path={data}", "task.instance_prompt=<toy>", "train.steps=3"
    tokens = "+models.new_tokens={mode: train, lr: 5e-2, ema: 0.5}"
    run = train(*own, tokens, "precision=bf16", "task.class_prompt=dog", "task.class_images=2", "sample.steps=2")
    [image] = sample(run, *SAMPLING, "precision=fp32", ranks=1)
    assert difference(image, draw(load_as_the_card_says(run.folder / "export", base))) <= 1
    command("export", run.folder, "export.ema=false", "-o", tmp_path / "last")

    frozen = (
        "+models.new_tokens={mode: frozen}",
        f"checkpoint.init_from={run.folder}",
        f"output_dir={tmp_path / 'next'}",
    )
    found, last, averaged = map(
        files_in, (train(*own, *frozen).folder / "export", tmp_path / "last", run.folder / "export")
    )
    assert not torch.equal(last["<toy>"]["<toy>"], averaged["<toy>"]["<toy>"])
    torch.testing.assert_close(found, last)


@pytest.mark.wide
def test_plan_needs_no_download(capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    own = "pipeline=sd15", "pipeline.new_tokens=[<toy>]", "pipeline.token_init=[dog]", "pipeline.token_vectors=3"
    command("plan", "--json", "+experiment=textual_inversion", *own, "devices=1", "train.micro_batch_size=8")
    units = json.loads(capsys.readouterr().out)["models"]["new_tokens"]["units"]
    assert sum(unit["parameters"] for unit in units) == 3 * 768


def test_long_captions_and_tokens_that_no_caption_has(settings):
    config = config_of(*settings_for(settings, "pipeline.token_vectors=3", "data.caption_chunks=2"))
    task = set_up_task(config, pipeline := open_pipeline(config))
    assert ["is in no caption" in warning for warning in task.check_data(task.dataset())] == [True, True]
    tokenizer = pipeline.prompt_encoder.tokenizers["text_encoder"]
    tokens = tokenizer.stock.convert_ids_to_tokens(tokenizer("cat " * 7 + "<hat>").tolist())
    assert [token for token in tokens if "hat" in token] == ["<hat>", "<hat>_1", "<hat>_2"]


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (["pipeline.new_tokens=null"], "new_tokens is not set"),
        (["pipeline.token_init=[dog]"], "for each of the 2 new"),
        (["pipeline.token_init=[dog,'']"], "text that is not empty"),
        (["pipeline.new_tokens=[<toy>,a]"], "already has a token 'a'"),
        (["pipeline.new_tokens=[<toy>,owl]"], "already has a token 'owl'"),
        (["pipeline.new_tokens=[<toy>,my hat]"], "must be one word"),
        (["pipeline.new_tokens=[<toy>,<toy>]"], "too alike"),
        (["pipeline.new_tokens=[<toy>,<toy>s]"], "too alike"),
        (["pipeline.new_tokens=[<Toy>,<hat>]"], "lower case"),
        (["pipeline.token_vectors=9"], "takes 8 tokens"),
        (["models.new_tokens.mode=lora"], "needs pretrained weights"),
        (["models.new_tokens.args={a: 1}"], "takes no _target_ or args"),
        (["roles.text_encoders=train", "models.text_encoder.stop_at=2"], "new_tokens.stop_at=2"),
    ],
)
def test_bad_tokens_are_refused(bad, reason, settings):
    with pytest.raises(InputError, match=reason):
        open_pipeline(config_of(*settings_for(settings, *bad)))


def test_the_token_file_of_another_program_is_read_or_refused(settings, base, tmp_path):
    width, file = (
        json.loads((base / "text_encoder/config.json").read_text())["hidden_size"],
        tmp_path / "toy.safetensors",
    )

    def start(path, names="<toy>"):
        own = f"models.new_tokens.path={path}", "pipeline.token_init=null", f"pipeline.new_tokens=[{names}]"
        return open_pipeline(config_of(*settings_for(settings, *own))).specs["new_tokens"].weights

    fingerprints = set()
    for path, vectors in ((file, torch.randn(width)), (tmp_path, torch.randn(1, width).half())):
        save_file({"emb_params": vectors}, file)
        assert torch.equal(start(path).read("text_encoder.weight"), vectors.float().reshape(1, -1))
        fingerprints.add(start(path).fingerprint())
    assert len(fingerprints) == 2
    for path, reason in ((file, "give their folder"), (tmp_path, "no hat.safetensors"), (file / "a", "not exist")):
        with pytest.raises(InputError, match=reason):
            start(path, "<toy>,<hat>")
    for shapes, reason in (
        ({"a": (2, width + 1)}, "another model"),
        ({"clip_l": width, "clip_g": width}, "one tensor"),
    ):
        save_file({key: torch.zeros(shape) for key, shape in shapes.items()}, file)
        with pytest.raises(InputError, match=reason):
            start(file)


def test_tokens_in_another_experiment_ask_for_their_model(settings):
    with pytest.raises(InputError, match=r"Add '\+models.new_tokens="):
        open_pipeline(config_of(*settings, *TOKENS))
