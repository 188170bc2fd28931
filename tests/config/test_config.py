"""The command line: what a shell user types is what the run gets, and a mistake is named."""

import random
import re
import subprocess
import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import pytest
import yaml

from tests.support.ranks import command, config_of
from trainer.config.compose import choices, compose
from trainer.config.overrides import parse
from trainer.config.schema import Config
from trainer.fields import flatten, from_plain
from trainer.tasks.autoencoder import Autoencoder

DEMO = "+experiment=sd_unet_te"


@dataclass
class OwnTask(Autoencoder):
    pass


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("train.stpes=3", ["train.stpes", "train.steps"]),
        ("batch_size=3", ["train.batch_size"]),
        ("+train.learning=3", ["train.learning"]),
        ("models.unte.lr=1e-4", ["unte", "'unet'"]),
        ("models.unet.strategy=ful", ["models.unet.strategy", "'full'"]),
        ("models.unet.wrap.policy=layers", ["'layer'"]),
        ("precision=bf61", ["precision=bf61", "'bf16'"]),
        ("+experiment=sd_unet", ["'sd_unet_te'"]),
        ("train.batch_size=0", ["train.batch_size", "at least 1"]),
        ("train.steps=many", ["train.steps", "many"]),
        ("models.unet.lr=nan", ["models.unet.lr"]),
        ("models.unet.lr=1e-5,3e-5", ["models.unet.lr"]),
        ("optimizer.momentum=0.9", ["optimizer.momentum", "adamw"]),
        ("task.noise_ofset=0.1", ["task.noise_offset"]),
        ("task.mine=1", ["write +task.mine="]),
        ("task.caption_dropout=2", ["task.caption_dropout", "at most 1"]),
        ("data.path=no/such/folder", ["data.path", "does not exist"]),
        ("data.encoding=klingon", ["data.encoding"]),
        ("validation.every=5", ["validation.fraction"]),
        ("pipeline=sd15", ["data.path is not set"]),
        ("optimizer.args=3", ["optimizer.args={name: value"]),
        ("optimizer.args={a: b", ["optimizer.args={name: value"]),
        ("optimizer.args={a=b}", ["optimizer.args={name: value"]),
        ("train={stpes: 3}", ["train.stpes", "train.steps"]),
        ("task={noise_ofset: 0.1}", ["noise_ofset", "noise_offset"]),
        ("models={unte: {lr: 1}}", ["unte", "'unet'"]),
        ("data.sources={cats: {pth: a}}", ["data.sources.cats.pth", "path'"]),
        ("data.sources={cats: a}", ["data.sources.cats", "{name: value"]),
        ("optimizer=null", ["optimizer.name", "adamw"]),
        ("schedule=null", ["schedule.name", "cosine"]),
        ("models.unet.lr=null", ["models.unet.lr"]),
        ("import_paths=[no/such/folder]", ["import_paths", "does not exist"]),
        ("photos", ["'photos' is not a key=value"]),
        ("--frobnicate", ["--frobnicate"]),
    ],
)
def test_mistake_is_named(setting, words, capsys, tmp_path):
    command(DEMO, setting, f"output_dir={tmp_path / 'run'}", status=2)
    message = capsys.readouterr().err
    assert all(word in message for word in words), message
    assert len(message.splitlines()) <= 2
    assert not (tmp_path / "run").exists()


def test_a_typo_is_refused_without_loading_torch():
    program = f"import sys, trainer.cli as c; print(c.main(['{DEMO}', 'sead=1']), 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "2 False\n"


def test_any_text_arrives_as_typed():
    rng = random.Random(0)
    pieces = [*"ab é,()[]{}=:#'\"\\/~*?!&|;<>%@+-.$", "猫", "007", "true", "1e3", "${x}", "???"]
    texts = ["/a/café photos (1)", "a cat, sitting", "[draft] a cat [v2]", "C:\\data\\", "it's 5 o'clock", "1984"]
    texts += ["a" + "".join(rng.choices(pieces, k=8)).replace("${", "$ {") for _ in range(40)]
    for text in texts:
        config = config_of(DEMO, f"data.path={text}", f"sample.prompts={text}")
        assert (config.data.path, config.sample.prompts) == (text, [text])


def test_lists_of_prompts():
    config = config_of(DEMO, """sample.prompts=[a dog's (big) ball, "a cat, sitting", 1984]""")
    assert config.sample.prompts == ["a dog's (big) ball", "a cat, sitting", "1984"]


def test_command_line_beats_family_and_a_real_model_inherits_nothing_from_the_demo():
    demo, real = config_of(DEMO), config_of(DEMO, "pipeline=sd15", "data.path=photos", "models.unet.lr=2e-6")
    assert demo.trained_models == real.trained_models == ["unet", "text_encoder"]
    assert (real.models["unet"].lr, real.models["text_encoder"].lr, real.data.resolution) == (2e-6, 3e-6, 512)
    assert real.train == Config().train != demo.train
    assert real.pipeline.path == "stable-diffusion-v1-5/stable-diffusion-v1-5"


def test_sources_and_models_can_be_added():
    config = config_of(DEMO, "data.sources.cats.path=a b", "data.sources.cats.weight=2", "+models.judge.path=x")
    assert (config.data.path, config.data.sources["cats"].path, config.data.sources["cats"].weight) == (None, "a b", 2)
    assert (config.models["judge"].path, config.models["judge"].sharding) == ("x", "full")


@pytest.mark.parametrize(
    ("mapping", "keys"),
    [
        ("optimizer.args={a: b, c: [1, 2]}", ["optimizer.args.a=b", "optimizer.args.c=[1,2]"]),
        ('optimizer.args={"a": 1e-3, "b": null}', ["optimizer.args.a=1e-3", "optimizer.args.b=null"]),
        ("optimizer={args: {a: {b: true}}}", ["optimizer.args.a.b=true"]),
        ("optimizer.args={}", []),
        ("models.unet.lora=${models.vae.lora}", []),
        ("models.unet.args={a: '${seed}'}", ["models.unet.args.a=0"]),
        ("models.unet.optimizer.args={a: b}", ["models.unet.optimizer.args.a=b"]),
        ("+models={judge: {path: x, args: {a: 1}}}", ["+models.judge.path=x", "+models.judge.args.a=1"]),
        ("task={noise_offset: 0.1, own: x}", ["task.noise_offset=0.1", "+task.own=x"]),
        ("data.sources={cats: {path: café (1)}}", ["data.sources.cats.path=café (1)"]),
        ("data={sources: {cats: {path: a}}}", ["data.sources.cats.path=a"]),
        ("precision={compute: bf16, reduce: bf16}", ["precision=bf16", "precision.reduce=bf16"]),
        ("train={epochs: 2}", ["train.epochs=2"]),
    ],
)
def test_a_mapping_is_the_same_as_its_keys(mapping, keys):
    start = DEMO, "output_dir=x", "optimizer._target_=own.Optimizer"
    assert config_of(*start, mapping) == config_of(*start, *keys)


def test_mappings_can_be_swept(tmp_path, capsys):
    """Each job gets as far as looking for its data."""
    swept = "data.sources=" + ",".join(f"{{{name}: {{path: {tmp_path / name}}}}}" for name in ("cats", "dogs"))
    command("-m", DEMO, "task={noise_offset: 0.1}", swept, f"output_dir={tmp_path}", status=1)
    assert re.findall(r"(\w+) does not exist", capsys.readouterr().err) == ["cats", "dogs"]


EXPERIMENT = "defaults: [vae, _self_]\nseed: 7\ndata: {path: photos}\n"


def write_experiment(folder, content, name="own.yaml"):
    (folder / "experiment").mkdir()
    (folder / "experiment" / name).write_bytes(content)


@pytest.mark.parametrize(
    ("start", "encoding"),
    [
        ("---\n# @package _global_\n", "utf-8"),
        ("%YAML 1.1\n--- # @package _global_\n", "utf-8"),
        ("# @package _global_\r\n", "utf-8-sig"),
        ("# @package _global_\r\n", "utf-16"),
        ("\n# Café\n# @author A. N. Other\n\n# @package _global_  # for Hydra\n", "utf-8"),
        ("", "utf-8"),
    ],
)
def test_an_experiment_may_start_in_any_way(start, encoding, tmp_path):
    write_experiment(tmp_path, (start + EXPERIMENT).encode(encoding))
    config = compose([parse("+experiment=own")], [tmp_path])
    assert (config.seed, config.trained_models) == (7, ["vae"])


def test_the_package_line_is_found_in_the_files_of_other_groups(tmp_path):
    (tmp_path / "precision").mkdir()
    (tmp_path / "precision" / "own.yaml").write_text("---\n# Mine\n# @package fsdp\nprefetch: 3\n")
    write_experiment(tmp_path, b"defaults: [vae, {override /precision: own}]\ndata: {path: photos}")
    assert compose([parse("+experiment=own")], [tmp_path]).fsdp.prefetch == 3


@pytest.mark.parametrize(
    ("content", "name", "words"),
    [
        ("# café".encode("cp1252"), "own.yaml", "not UTF-8"),
        (b"- seed: 1", "own.yaml", "key: value"),
        (b"seed=1", "own.yaml", "key: value"),
        (b"seed: 1\n---\nseed: 2", "own.yaml", "single document"),
        (b"seed: 1", "own.yml", "end in .yaml"),
    ],
)
def test_an_experiment_that_cannot_be_read_is_named(content, name, words, tmp_path, capsys):
    write_experiment(tmp_path, content, name)
    command("--config-dir", tmp_path, "+experiment=own", status=2)
    message = capsys.readouterr().err
    assert words in message
    assert str(tmp_path / "experiment" / name) in message


def test_epochs_replace_steps():
    assert asdict(config_of(DEMO, "train.epochs=2").train).items() >= {"epochs": 2, "steps": None}.items()


def test_a_model_can_have_its_own_optimizer_and_schedule():
    config = config_of(DEMO, "optimizer.betas=[0.5,0.9]", "models.unet.optimizer=sgd", "models.unet.schedule=linear")
    assert (config.optimizer_for("unet").name, config.optimizer_for("unet").betas) == ("sgd", None)
    assert config.optimizer_for("text_encoder").betas == [0.5, 0.9]
    assert [config.schedule_for(name).name for name in config.trained_models] == ["linear", "cosine"]


@pytest.mark.parametrize("experiment", sorted(set(choices("experiment")) - {"custom"}))
def test_every_experiment_prints_a_config_that_reads_back(experiment, capsys):
    command(f"+experiment={experiment}", "output_dir=x", "--cfg", "job")
    printed = from_plain(Config, yaml.safe_load(capsys.readouterr().out))
    assert replace(config_of(f"+experiment={experiment}", "output_dir=x"), import_paths=[]) == printed


def test_every_key_can_be_set_without_a_plus():
    config = config_of(DEMO)
    values = {
        key: value for key, value in flatten(asdict(config)).items() if key not in ("train.epochs", "import_paths")
    }
    assert config_of(DEMO, *(f"{key}={'null' if value is None else value}" for key, value in values.items())) == config


def test_a_setting_that_is_switched_off_is_reported(capsys):
    command(DEMO, "models.vae.lr=1e-4", "data.keep_tags=1", "data.path=no/such/folder", status=2)
    assert capsys.readouterr().err.count("has no effect") == 2
    command("+experiment=vae", "models.unet.strategy=full", "sample.steps=2", "data.path=no/such/folder", status=2)
    assert capsys.readouterr().err.count("has no effect") == 2
    command("+experiment=vae", "data.shuffle_tags=true", "data.path=no/such/folder", status=2)
    assert "data.shuffle_tags has no effect: this task reads no text" in capsys.readouterr().err


@pytest.mark.parametrize(
    "settings",
    [
        ["backend.tune=auto", "fsdp.engine=fsdp1"],
        ["backend.tune=auto", "backend=xla"],
        ["validation.batch_size=4"],
        ["validation={batch_size: 4}"],
        ["backend.memory_gb=8", "backend=cpu"],
        ["data.cache=auto", "task._target_=tests.config.test_config.OwnTask"],
        ["optimizer=sgd", "optimizer._target_=torch.optim.Adam"],
        ["optimizer.weight_decay=0.1", "models.vae.optimizer=sgd"],
        ["optimizer.eps=1e-6", "optimizer.args.eps=1e-7"],
        ["schedule.warmup_steps=5", "models.vae.schedule.warmup_steps=2"],
        ["roles.autoencoder=lora", "models.vae.mode=train"],
    ],
)
def test_a_setting_that_another_one_replaces_is_reported(settings, capsys):
    command("+experiment=vae", *settings, "data.path=no/such/folder", status=2)
    [key] = re.findall(r"warning: (\S+) has no effect", capsys.readouterr().err)
    assert settings[0].partition("=")[0] in key


def test_help_lists_every_choice(capsys):
    command("--help")
    page = capsys.readouterr().out
    assert all(choice in page for group in ("experiment", "pipeline", "backend") for choice in choices(group))


def test_every_key_is_in_the_manual():
    docs = Path(__file__).parents[2] / "docs"
    named = set(
        re.findall(r"`([\w.]+)", (docs / "configuration.md").read_text() + (docs / "experiments.md").read_text())
    )
    keys = {
        key for name in ("dreambooth", "vae_gan", "llava") for key in flatten(asdict(config_of(f"+experiment={name}")))
    }
    own = {re.sub(r"^models\.\w+\.(optimizer|schedule|args)\..*|^models\.\w+\.", r"\1", key) for key in keys}
    assert own - named == {"task._target_"}
