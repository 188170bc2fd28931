"""A secret is in no byte that a command writes or prints. Every planted one starts with `PLANTED`."""

import json
import logging
import os
import re
import shutil
import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import pytest
import torch
import yaml
from omegaconf import OmegaConf
from PIL import Image
from safetensors.torch import load_file

from tests.support import toys
from tests.support.compare import assert_identical
from tests.support.processes import free_port, running
from tests.support.ranks import CONF, command, config_of, exported_weights
from tests.support.released import FIXTURES
from trainer import redaction
from trainer.config.handover import hand_over, take_over
from trainer.config.references import aligned, resolve, restored, shown, stored
from trainer.config.schema import Config, Reference
from trainer.errors import TRUST_CODE
from trainer.export.folder import hide_arguments
from trainer.families.base import open_pipeline
from trainer.fields import from_plain
from trainer.tasks.base import SampleRequest

PLANTED = "pLaNtEd"
ENVIRONMENT = {
    "MY_TOKEN": f"{PLANTED}-whole",
    "INSIDE": f"{PLANTED}-inside",
    "UNREMARKABLE": f"{PLANTED}-under/no'telling\\name",
    "PASSED_ON": f"{PLANTED}-passed-on",
    "URL_PART": f"{PLANTED}-in-a-url",
    "WHOLE_URL": f"https://me:{PLANTED}-whole-url@example.invalid/a?sig={PLANTED}-whole-query",
    "OPTIONS": f"{{secret: {PLANTED}-decoded}}",
    "WANDB_API_KEY": PLANTED + "0" * 33,
    "RATE": "0.01",
}
EXPERIMENT = f"""
defaults: [toy, _self_]
task:
  _target_: tests.test_secrets.Talkative
  api_key: {PLANTED}-in-a-file
  note: ${{oc.env:PASSED_ON}}
models:
  first:
    _target_: tests.test_secrets.Client
    lr: ${{oc.env:RATE}}
    args:
      token: ${{oc.env:MY_TOKEN}}
      headers: {{Authorization: "Bearer ${{oc.env:INSIDE}}"}}
      password: ${{oc.env:NOT_SET,{PLANTED}-default}}
      access_token: ${{oc.env:MY_TOKEN,{PLANTED}-unused-default}}
      pwd: 9182736450
      label: ${{oc.env:UNREMARKABLE}}
      relayed: ["key ${{task.api_key}}", "${{task.note}}"]
      database: postgresql://${{oc.env:URL_PART}}:{PLANTED}-half@example.invalid/db
      mirror: ${{oc.env:WHOLE_URL}}
      options: ${{oc.decode:${{oc.env:OPTIONS}}}}
"""
TYPED = (
    f"models.first.args.hf_token={PLANTED}-typed",
    f"models.first.args.weights=https://{PLANTED}-user@example.invalid/w.pt?version=2&X-Amz-Signature={PLANTED}-signed",
    f"models.first.args.store={{url: 's3://id:{PLANTED}/slash@bucket/a', client_secret: {PLANTED}-mapped}}",
    f"models.first.args.connection=host=db password={PLANTED}-connection",
    "models.first.args.from_shell=a ${oc.env:MY_TOKEN} b",
)


class Client(toys.Odd):
    """Repeats its arguments wherever a library might."""

    def __init__(self, **options):
        super().__init__()
        print(options)
        logging.getLogger("library").warning("Connecting with %s", json.dumps(options))
        if os.environ.get("NEEDS") not in (None, options["token"]):
            raise LookupError(f"401 for {options}")


@dataclass
class Talkative(toys.Regression):
    api_key: str = ""
    note: str = ""
    by_default: str = "${oc.env:UNREMARKABLE}"

    def sample_requests(self, dataset):
        return [SampleRequest("one", 0)]

    def sample(self, models, requests):
        print(self, file=sys.stderr)
        return [Image.new("RGB", (8, 8))] * len(requests)


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    for name, value in (ENVIRONMENT | {redaction.VARIABLE: "", "XDG_CACHE_HOME": str(tmp_path / "out/cache")}).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def job(tmp_path):
    (tmp_path / "conf" / "experiment").mkdir(parents=True)
    (tmp_path / "conf" / "experiment" / "secret.yaml").write_text(EXPERIMENT)
    folders = "--config-dir", tmp_path / "conf", "--config-dir", CONF
    return [*folders, "+experiment=secret", "devices=1", "train.steps=2", "wandb.project=p"]


def assert_nowhere(folder, printed):
    paths = list(folder.rglob("*"))
    assert paths
    leaks = [
        str(path)
        for path in paths
        if PLANTED in path.name or (path.is_file() and PLANTED.encode() in path.read_bytes())
    ]
    assert leaks == []
    assert [line for line in printed.splitlines() if PLANTED in line] == []


def as_a_new_command(monkeypatch, *arguments, **options):
    monkeypatch.setenv(redaction.VARIABLE, "")
    command(*arguments, **options)


@pytest.mark.smoke
def test_train_resume_export_and_sample(job, tmp_path, capfd, monkeypatch, forked_ranks):
    out = tmp_path / "out"
    run, settings = out / "run", [*job, f"output_dir={out / 'run'}"]
    monkeypatch.setenv("NEEDS", ENVIRONMENT["MY_TOKEN"])
    as_a_new_command(monkeypatch, *settings, *TYPED, "--cfg=job")
    as_a_new_command(monkeypatch, *settings, *TYPED, "train.stop_at=1")
    written = yaml.safe_load((run / "config.yaml").read_text())["models"]["first"]
    assert (written["lr"], written["args"]["token"]) == ("${oc.env:RATE}", "${oc.env:MY_TOKEN}")
    assert written["args"]["weights"] == "https://***@example.invalid/w.pt?version=2&X-Amz-Signature=***"

    for name in ("MY_TOKEN", "INSIDE", "URL_PART", "WHOLE_URL"):
        monkeypatch.setenv(name, ENVIRONMENT[name].replace(PLANTED, f"{PLANTED}2"))
    rotated = [setting.replace(PLANTED, f"{PLANTED}2") for setting in TYPED]
    as_a_new_command(monkeypatch, *settings, *rotated, status=1)  # the old token is asked for: a traceback
    monkeypatch.setenv("NEEDS", os.environ["MY_TOKEN"])
    with monkeypatch.context() as changed:
        changed.setenv("RATE", "0.02")
        changed.setenv("UNREMARKABLE", f"{PLANTED}-another")
        as_a_new_command(monkeypatch, *settings, *rotated, status=2)
    as_a_new_command(monkeypatch, *settings, *rotated)
    as_a_new_command(monkeypatch, "export", run, TRUST_CODE, rotated[1], "-o", out / "again")
    as_a_new_command(monkeypatch, "sample", run, TRUST_CODE, f"task.api_key={PLANTED}-given-again")

    printed = "".join(capfd.readouterr())
    assert "LookupError: 401" in printed
    assert re.findall(r"^  (\S+): .* -> ", printed, re.MULTILINE) == ["models.first.args.label", "models.first.lr"]
    assert "Resuming from" in printed
    assert list(run.glob("wandb/offline-run-*/*.wandb"))
    assert_nowhere(out, printed)
    assert_identical(exported_weights(out / "again"), exported_weights(run / "export"))
    code = (run / "export" / "README.md").read_text().split("```")[1].removeprefix("python")
    exec(code.replace("THIS_FOLDER", str(run / "export")), {})  # which gives `Client` its token


def test_a_sweep(job, tmp_path, capfd, forked_ranks):
    urls = ",".join(f"https://example.invalid/a?file={PLANTED}-{name}&sig={PLANTED}-signature" for name in "ab")
    swept = f"models.first.args.url={urls}", "models.first.args.other=choice('${oc.env:UNREMARKABLE}')"
    command("-m", *job, *TYPED, *swept, "train.steps=1", f"output_dir={tmp_path / 'out'}")
    table = (tmp_path / "out" / "results.csv").read_text()
    assert table.count("finished,https://example.invalid/a?file=***&sig=*** (") == 2
    assert table.count("${oc.env:UNREMARKABLE}") == 2
    assert "9182736450" not in (tmp_path / "out" / "multirun.yaml").read_text()
    assert_nowhere(tmp_path / "out", "".join(capfd.readouterr()))


@pytest.mark.wide
@pytest.mark.parametrize("way", ["submitit", "optuna", "torchrun"])
def test_other_ways_to_start(way, job, tmp_path):
    swept = f"models.first.args.api_key=choice({PLANTED}-swept)"
    torchrun = "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "-m", "trainer"
    start = {
        "submitit": ("trainer", "-m", "+launcher=local", swept),
        "optuna": ("trainer", "-m", "+sweeper=optuna", "hydra.sweeper.n_trials=1", swept),
        "torchrun": torchrun,
    }
    (out := tmp_path / "out").mkdir()
    arguments = sys.executable, "-m", *start[way], *job, *TYPED, f"output_dir={out / 'run'}"
    with running(*map(str, arguments), log=out / "printed", TMPDIR=str(out)) as process:
        assert process.wait() == 0, (out / "printed").read_text()
    assert list(out.rglob("trainer_export.json"))
    assert_nowhere(out, "")


@pytest.mark.wide
def test_places_from_the_environment(tmp_path, capfd, monkeypatch, forked_ranks):
    """A built-in job, whose export needs no trust."""
    for name in ("model", "data"):
        shutil.copytree(FIXTURES / "format-1" / name, tmp_path / PLANTED / name)
    monkeypatch.setenv("PLACE", f"{tmp_path / PLANTED}/")
    out = tmp_path / "out"
    places = (
        "pipeline.path=${oc.env:PLACE}model",
        "data.path=${oc.env:PLACE}data",
        "checkpoint.dir=${oc.env:PLACE}saved",
    )
    settings = "+experiment=sd_unet_te", "pipeline=sd15", "roles.denoiser=lora", "data.resolution=16", "data.check=read"
    settings += (
        "devices=1",
        "data.workers=0",
        "train.steps=1",
        "train.batch_size=2",
        "sample.every=0",
        "data.cache=true",
    )
    command(*settings, *places, f"output_dir={out / 'run'}")
    as_a_new_command(monkeypatch, "export", out / "run", "-o", out / "again")
    assert load_file(out / "again" / "pytorch_lora_weights.safetensors")
    monkeypatch.delenv("PLACE")
    saved = shutil.move(tmp_path / PLANTED / "saved", out / "saved")
    printed = "".join(capfd.readouterr())
    as_a_new_command(monkeypatch, "export", saved, "-o", out / "elsewhere", status=2)
    assert "Set PLACE as in training, or add pipeline.path=" in capfd.readouterr().err
    assert_nowhere(out, printed)


def test_a_librarys_config_keeps_what_it_needs_and_no_secret(toy, tmp_path, monkeypatch):
    monkeypatch.setenv("ACTIVATION", "gelu_fast")
    given = "n_layer: 1, n_embd: 4, n_head: 1, activation_function: '${oc.env:ACTIVATION}'"
    given += f", token: {PLANTED}-typed, label: '${{oc.env:UNREMARKABLE}}'"
    config = config_of(*toy, f"+models.gpt={{_target_: transformers.GPT2Model, args: {{{given}}}}}")
    (tmp_path / "out").mkdir()
    pipeline = open_pipeline(config, with_weights=False)
    hide_arguments(pipeline)
    pipeline.specs["gpt"].export_config(tmp_path / "out", torch.float32)
    assert json.loads((tmp_path / "out" / "config.json").read_text())["activation_function"] == "gelu_fast"
    assert_nowhere(tmp_path / "out", "")


@pytest.mark.parametrize(
    "setting",
    [
        "seed=${oc.env:UNREMARKABLE}",
        "precision.master=${oc.env:UNREMARKABLE}",
        "data.path=${oc.env:WHOLE_URL}",
        f"data.path=https://{PLANTED}@example.invalid/a.tar",
        f"wandb.token={PLANTED}",
        f"models.vae={{token: {PLANTED}",
        f"--token={PLANTED}",
        f"https://me:{PLANTED}@example.invalid",
    ],
)
def test_a_refusal_does_not_repeat_it(setting, capsys):
    command("+experiment=vae", setting, "--cfg=job", status=2)
    assert PLANTED not in "".join(capsys.readouterr())


def test_the_file_that_starts_the_ranks(toy, monkeypatch):
    monkeypatch.setattr("trainer.config.handover.exit_with_parent", lambda parent: None)
    config = config_of(*toy, *TYPED, "+task.kind=${oc.env:UNREMARKABLE}")
    with hand_over(asdict(config), config) as file:
        assert PLANTED not in Path(file).read_text()
        assert take_over(file) == asdict(config)


def with_argument(name, value):
    plain, references = resolve(OmegaConf.create({"models": {"first": {"args": {name: value}}}}))
    return replace(from_plain(Config, plain), references=references)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("pad_token", "endoftext"),
        ("token", "ohwxperson"),
        ("placeholder_token", "my-concept"),
        ("max_tokens", "1000000"),
        ("image_key", "pixel_values"),
        ("secret_size", "1024"),
        ("url", "https://example.invalid:8080/a@b?download=true"),
        ("url", "abfs://container@account/a"),
        ("url", "hf://datasets/someone/set@main/a"),
    ],
)
def test_what_is_no_secret_is_written(name, value):
    assert str(stored(with_argument(name, value)).models["first"].args[name]) == value


@pytest.mark.parametrize(
    ("before", "now", "is_same"),
    [
        ("https://a:b@example.invalid/w", "https://c:d@example.invalid/w", True),
        ("https://example.invalid/w?file=a&se=1&sig=1", "https://example.invalid/w?file=a&se=2&sig=2", True),
        ("https://example.invalid/w?file=a&sig=1", "https://example.invalid/w?file=b&sig=1", False),
        ("https://a:b@example.invalid/w", "https://a:b@example.invalid/v", False),
        ("${oc.env:INSIDE}", ENVIRONMENT["INSIDE"], True),
        ("${oc.env:INSIDE}", "${oc.env:PASSED_ON}", False),
    ],
)
def test_a_resume_sees_every_change_but_that_of_a_credential(before, now, is_same):
    current = with_argument("source", now)
    assert (aligned(stored(with_argument("source", before)), current).models == current.models) == is_same


@pytest.mark.parametrize(
    "template", ["${oc.env:%s}", "someone/${oc.env:%s}", "https://example.invalid/?sig=${oc.env:%s}"]
)
@pytest.mark.parametrize("variable", ["MY_TOKEN", "UNREMARKABLE"])
def test_someone_elses_checkpoint_gets_nothing_from_the_environment(template, variable, monkeypatch):
    with monkeypatch.context() as theirs:
        theirs.setenv(variable, "what its author had")
        saved = stored(with_argument("source", template % variable))
    honest = saved.references["models.first.args.source"]
    for reference in (honest, Reference([variable], [], honest.digest), Reference([variable]), Reference()):
        saved.references["models.first.args.source"] = reference
        assert PLANTED not in str(restored(saved, trusted=False))


@pytest.mark.parametrize("then", ["trainer.pipelines.listed.ListedModels", "trainer.families.base.Pipeline"])
@pytest.mark.parametrize("now", ["trainer.pipelines.listed.ListedModels", "trainer.families.base.Pipeline"])
def test_the_environment_may_give_either_name_of_a_class_that_has_moved(toy, then, now, monkeypatch):
    settings = *toy, "pipeline._target_=${oc.env:FAMILY}"
    monkeypatch.setenv("FAMILY", then)
    saved = stored(config_of(*settings))
    assert saved.pipeline._target_ == "${oc.env:FAMILY}"
    monkeypatch.setenv("FAMILY", now)
    current = config_of(*settings)
    assert aligned(saved, current).pipeline == current.pipeline
    assert restored(saved, trusted=False).config.pipeline._target_ == now
    monkeypatch.setenv("FAMILY", "trainer.pipelines.flux.Flux")
    assert "pipeline._target_" in restored(saved, trusted=False).lost


def test_a_default_that_is_used_is_kept(toy):
    config = config_of(*toy, "+task.kind=${oc.env:NOT_SET,methods}")
    assert shown(config)["task"]["kind"] == stored(config).task["kind"] == "methods"
