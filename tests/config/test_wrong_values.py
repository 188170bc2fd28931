"""Any wrong value of any key ends the command with status 2 and one message that names the key.

The keys come from the schema, the tasks' fields and the constructors' signatures, so a new one is covered by itself.
Where Hydra must compose the config first, which takes a good part of a second, a key gets a few of its wrong values.
"""

import inspect
import json
import math
import pkgutil
import random
from dataclasses import dataclass, fields, is_dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import pytest
import yaml

from tests.support import ranks, tiny
from tests.support.composing import cached_files
from tests.support.marks import wide
from trainer import cli
from trainer.config import compose
from trainer.config.optimizer_rules import PRESET_OPTIONS
from trainer.config.schema import Config
from trainer.training.optimizers import PRESETS

DEMO = "+experiment=sd_unet_te"
MAY_BE_NEGATIVE = ("optimizer.args.decay_rate", "task.encoder_mean")
MAY_BE_INFINITE = ("optimizer.args.growth_rate",)
GROUPS = ("backend", "pipeline", "precision", "task")


@dataclass(frozen=True)
class Key:
    name: str
    kind: Any
    rules: Any
    context: tuple[str, ...] = (DEMO,)
    prefix: str = ""


def keys_of(section, path="", **more):
    hints = get_type_hints(section)
    for field in (each for each in fields(section) if not each.metadata.get("omegaconf_ignore")):
        name, kind = path + field.name, field.metadata.get("kind", hints[field.name])
        rules = {"fewest": int(field.default_factory is not list), **field.metadata}
        yield Key(name, kind, rules, **more)
        if get_origin(kind) is dict and (item := get_args(kind)[1]) is not Any:
            name, kind = f"{name}.unet", item
            yield Key(name, kind, rules, **more)
        if is_dataclass(kind):
            yield from keys_of(kind, f"{name}.", **more)


def annotated(name, kind, context):
    kind, rules = get_args(kind) if get_origin(kind) is Annotated else (kind, {})
    return Key(name, kind, rules, context)


def constructor_keys():
    """Those of each task, built-in network and preset optimizer. One that several share is listed once."""
    found = {}
    for experiment in sorted(set(compose.choices("experiment")) - {"custom"}):
        context = (f"+experiment={experiment}",)
        config = ranks.config_of(*context)
        task = pkgutil.resolve_name(config.task["_target_"])
        for key in keys_of(task, "task.", context=context, prefix="+"):
            found.setdefault(task.__dataclass_fields__[key.name.removeprefix("task.")], key)
        for name, model in config.models.items():
            if str(model._target_).startswith("trainer."):
                for argument in inspect.signature(pkgutil.resolve_name(model._target_)).parameters.values():
                    key = annotated(f"models.{name}.args.{argument.name}", argument.annotation, context)
                    found[model._target_, argument.name] = key
    for preset, target in PRESETS.items():
        for option in list(inspect.signature(pkgutil.resolve_name(target)).parameters)[2:]:
            kind = PRESET_OPTIONS[preset][option]
            key = annotated(f"optimizer.args.{option}", kind, ("+experiment=vae", f"optimizer={preset}"))
            found.setdefault((option, repr(kind)), key)
    return list(found.values())


def candidates(key, rng):
    word = "".join(rng.choices("bcdfghjkmpqvwxz", k=6))
    scalars = [word, "", None, True, 0, rng.randint(2, 9), -rng.randint(1, 99), rng.uniform(0.1, 0.9)]
    scalars += [-rng.uniform(0.1, 0.9), math.nan, math.inf, -math.inf, 10**40, 1e300]
    scalars += [key.rules[limit] + step for limit, step in (("least", -1), ("most", 1)) if limit in key.rules]
    scalars += [key.rules[limit] for limit in ("above", "below") if limit in key.rules]
    lengths = {list: 1, tuple: len(get_args(key.kind))}
    length = next((lengths[origin] for origin in map(get_origin, options_of(key.kind)) if origin in lengths), 0)
    lists = [[item] * length for item in scalars] + [[0.5] * 5] if length else [[1]]
    return [*scalars, *lists, [], [[1]], {word: 1}]


def options_of(kind):
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else [kind]


def is_right(value, kind, rules, name):
    """A test of the value alone. It may hold a wrong value for right, but never the reverse."""
    origin, inner = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return any(is_right(value, option, rules, name) for option in inner)
    if origin is Annotated:
        return is_right(value, *inner, name)
    if origin is Literal or kind is NoneType:
        return value in (inner or [None])
    if origin in (list, tuple):
        if type(value) is not list:
            return False
        kinds = inner if origin is tuple else inner * len(value)
        has_length = len(value) == len(kinds) >= rules.get("fewest", 1)
        return has_length and all(is_right(item, each, rules, name) for item, each in zip(value, kinds, strict=True))
    if origin is dict:
        return type(value) is dict and inner[1] is Any
    if kind is str:
        return type(value) in (str, int) and "choices" not in rules and (value != "" or "blank" in rules)
    if kind is bool:
        return type(value) is bool or (type(value) is int and value in (0, 1) and "below" not in rules)
    if kind not in (int, float) or type(value) not in (int, kind):
        return False
    least, most = (-1e9 if name in MAY_BE_NEGATIVE else 0), (math.inf if name in MAY_BE_INFINITE else 1e9)
    is_within = rules.get("least", least) <= value <= rules.get("most", most)
    return is_within and value > rules.get("above", -math.inf) and value != rules.get("below")


def takes_text(key):
    is_free_text = {str, list[str]} & {kind for kind in options_of(key.kind) if get_origin(kind) in (None, list)}
    return is_free_text and "choices" not in key.rules


def wrong_values(key, rng):
    return [value for value in candidates(key, rng) if not is_right(value, key.kind, key.rules, key.name)]


def typed(value):
    if isinstance(value, list):
        return f"[{','.join(typed(item) or repr('') for item in value)}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}: {typed(item)}" for name, item in value.items()) + "}"
    return "null" if value is None else str(value).lower()


def nested(name, value):
    head, _, rest = name.partition(".")
    return {head: nested(rest, value) if rest else value}


@pytest.fixture
def fault_of(monkeypatch, capsys, tmp_path):
    """What is amiss with the way in which the command ends, if anything. No rank is started."""
    monkeypatch.setattr("trainer.cli.launcher.launch", lambda *arguments: 0)
    monkeypatch.chdir(tmp_path)

    def fault_of(name, *arguments):
        try:
            status = cli.main(arguments)
        except Exception as error:
            return f"{arguments}: {error!r}"
        printed = capsys.readouterr()
        lines = [line for line in (printed.out + printed.err).splitlines() if " has no effect: " not in line]
        is_named = len(lines) == 1 and lines[0].startswith("error: ") and name in lines[0]
        has_written = (tmp_path / "runs").exists()
        return None if status == 2 and is_named and not has_written else f"{arguments}: status {status}, {lines}"

    return fault_of


def assert_no_faults(faults):
    faults = [fault for fault in faults if fault]
    assert not faults, "\n".join(faults)


@pytest.mark.smoke
def test_every_key_of_the_schema_on_the_command_line(fault_of, monkeypatch):
    monkeypatch.setattr(compose, "_compose", None)  # none gets as far as Hydra, which would take half an hour
    rng, cases = random.Random(0), []
    for key in keys_of(Config):
        values = wrong_values(key, rng)
        if takes_text(key):  # on the command line, all but null and nothing is text
            may_be_empty = key.rules.get("blank") or not key.rules["fewest"]
            values = [value for value in values if value is None or (value in ("", []) and not may_be_empty)]
            values = [value for value in values if value != [] or str not in options_of(key.kind)]
        elif is_dataclass(key.kind) or get_origin(key.kind) is dict:  # its keys and its groups' files have other tests
            values = [value for value in values if not isinstance(value, dict) and key.name not in GROUPS]
        if key.name.endswith(("optimizer", "schedule")):  # `optimizer=null` is short for `optimizer.name=null`
            values.remove(None)
        cases += [(key.name, DEMO, f"{key.name}={typed(value)}") for value in values]
    assert len(cases) > 2000
    assert_no_faults(fault_of(*case) for case in cases)


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("count", [12, wide(None)])
def test_every_argument_of_a_task_a_network_and_an_optimizer(count, fault_of):
    rng = random.Random(0)
    cases = [(key, value) for key in constructor_keys() for value in rng.sample(wrong_values(key, rng), 4)]
    with cached_files():
        assert_no_faults(
            fault_of(key.name, *key.context, f"{key.prefix}{key.name}={typed(value)}")
            for key, value in (rng.sample(cases, count) if count else cases)
        )


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("count", [8, wide(None)])
def test_every_key_of_the_schema_in_a_file(count, fault_of, tmp_path):
    rng = random.Random(0)
    cases = [(key, value) for key in keys_of(Config) for value in rng.sample(wrong_values(key, rng), 2)]
    (tmp_path / "experiment").mkdir()

    def fault_in_file(key, value):
        settings = {"defaults": ["vae", "_self_"], "data": {"path": "shapes:basic"}} | nested(key.name, value)
        if key.name.startswith("models.unet.parts.unet."):
            settings["models"]["unet"]["parts"]["unet"].setdefault("match", ["conv_in"])
        (tmp_path / "experiment" / "own.yaml").write_text(yaml.safe_dump(settings))
        fault = fault_of(key.name, "--config-dir", str(tmp_path), "+experiment=own")
        return fault and f"{key.name}: {value!r} {fault}"

    assert_no_faults(fault_in_file(*case) for case in (rng.sample(cases, count) if count else cases))


@pytest.mark.parametrize(
    "settings",
    [
        ("+experiment=dmd2", "task.steps=0"),  # sample.steps refers to it
        ("+experiment=dmd2", "task.steps=many"),
        ("+experiment=dmd2", "sample.guidance=-1"),
        (DEMO, "data.workers=${oc.env:WRONG}"),
        (DEMO, "roles.denoiser=${oc.env:WRONG}"),
        (DEMO, "models.unet.optimizer.args.maximize=${oc.env:WRONG}"),
    ],
)
def test_a_value_that_comes_by_a_reference(settings, fault_of, monkeypatch):
    monkeypatch.setenv("WRONG", "-3")
    assert_no_faults([fault_of(settings[-1].partition("=")[0], *settings)])


def test_text_is_read_as_the_type_of_its_key(monkeypatch):
    monkeypatch.setenv("COUNT", "3")
    config = ranks.config_of(DEMO, "data.workers=${oc.env:COUNT}", "data.cache=off", "optimizer.args.maximize=no")
    assert (config.data.workers, config.data.cache, config.optimizer.args) == (3, False, {"maximize": False})


def test_each_preset_takes_its_constructors_defaults():
    for preset, target in PRESETS.items():
        arguments = list(inspect.signature(pkgutil.resolve_name(target)).parameters.values())[2:]
        defaults = {each.name: list(each.default) if each.name == "betas" else each.default for each in arguments}
        config = ranks.config_of("+experiment=vae", f"optimizer={preset}", f"optimizer.args={typed(defaults)}")
        assert config.optimizer.args == defaults


ANY_TEXT = (
    *("output_dir", "checkpoint.dir", "data.cache_dir", "data.default_caption", "task.class_path"),
    *("sample.prompts", "sample.negative_prompt", "pipeline.new_tokens", "pipeline.token_init", "task.class_prompt"),
    *("data.subset", "task.instance_prompt", "wandb.project", "wandb.entity", "wandb.name"),
)
LORA, TOKENS = (DEMO, "models.unet.mode=lora"), ("+experiment=textual_inversion",)
IN_EFFECT = {
    "models.unet.lora.targets": LORA,
    "models.unet.lora.path": LORA,
    "models.unet.ema_of": (DEMO, "models.unet.mode=frozen", "models.unet.ema=0.9"),
    "models.unet.parts.unet.match": (DEMO, "models.unet.parts.unet.lr=1e-3"),
    "data.conditioning_path": ("+experiment=controlnet",),
    "data.conditioning_column": ("+experiment=controlnet",),
    "data.rejected_path": ("+experiment=dpo",),
    "data.rejected_column": ("+experiment=dpo",),
}
BEYOND_THE_MODELS = [
    (DEMO, "sample.every=1", "sample.steps=5000"),
    (DEMO, "task.max_timestep=5000"),
    (DEMO, "task.min_timestep=5000"),
    (DEMO, "pipeline.clip_skip=99"),
    (DEMO, "data.resolution=33"),
    (DEMO, "data.resolutions=[32,33]"),
    (DEMO, "data.buckets=true", "data.bucket_step=3"),
    (DEMO, "fsdp.strategy=hybrid", "fsdp.group_size=3"),
    (DEMO, "models.unet.recomputed_blocks=999"),
    (*TOKENS, "pipeline.token_vectors=999"),
    ("+experiment=lcm", "task.solver_steps=5000"),
    ("+experiment=lcm", "sample.every=1", "sample.steps=500"),
    ("+experiment=dmd2", "task.max_timestep=5000"),
    ("+experiment=repa", "task.encoder_size=3"),
    ("+experiment=vae_gan", "models.discriminator.args.layers=9"),
]


@pytest.mark.wide
@pytest.mark.timeout(1800)
@pytest.mark.usefixtures("forked_ranks")
def test_a_name_or_a_number_that_only_the_files_can_refute(tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    images = tiny.write_images(tmp_path / "images", 2)
    rows = [{"file_name": f"00{n}.png", "text": "a cat", "split": split} for n, split in enumerate(("train", "test"))]
    (images / "metadata.json").write_text(json.dumps(rows))
    cases = list(BEYOND_THE_MODELS)
    for key in (*keys_of(Config), *constructor_keys()):
        if takes_text(key) and key.name not in ANY_TEXT:
            context = IN_EFFECT.get(key.name, key.context)
            context = ("+experiment=dmd2_gan",) if context == ("+experiment=dmd2",) else context
            cases.append((*context, f"{key.prefix}{key.name}=no_such_thing"))

    def fault_in_a_run(number, *settings):
        name, folder = settings[-1].lstrip("+").partition("=")[0], tmp_path / str(number)
        usual = f"data.path={images}", f"output_dir={folder}", "devices=1", "train.steps=1", "sample.every=0"
        status, printed = cli.main([*usual, *settings]), "".join(capfd.readouterr())
        is_named = printed.count("error: ") == 1 and name in printed.partition("error: ")[2]
        is_plain = status == 2 and "Traceback" not in printed and not folder.exists()
        return None if is_named and is_plain else f"{settings}: status {status}, {printed[-300:]!r}"

    assert_no_faults(fault_in_a_run(number, *case) for number, case in enumerate(cases))
