"""What the manual shows must work: its commands, keys, names, links and Python."""

import ast
import dataclasses
import inspect
import multiprocessing.forkserver
import pkgutil
import re
import shlex
import sys
import textwrap
import tomllib
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from diffusers import UNet2DModel
from PIL import Image

import trainer
from tests.support.experiments import BUNDLED
from tests.support.marks import wide
from tests.support.ranks import command, config_of, read_metrics, run_function, train
from trainer.config import compose
from trainer.config.schema import type_at
from trainer.families.base import open_pipeline
from trainer.own_loop.sharded import Sharded

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
TEXT = {page.name: page.read_text() for page in PAGES}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

# What the manual of version 0.3 showed, whatever today's shows.
RELEASED = {
    "trainer": """COUNT Batch Captioned ChatModel Clip Codec Composite Config Conversation Conversations Diffusion Draws
        Example FlowSchedule InputError LanguageModelFamily LatentDiffusion Metric NoiseSchedule Phase PromptEncoder
        RunError SampleRequest Task TemplateTokenizer TextToImage Traits VideoCodec bounded from_tokens mean_per_sample
        to_images to_tokens train models.lora_names.KohyaNaming""",
    "trainer.Task": """prepare loss dataset collate example_to_plan branches_on_batch phases graph_key sample_requests
        sample setup step step_draws config pipeline needs_pixels reads_masks""",
    "trainer.TextToImage": "image_inputs prompt_inputs latents prompts denoise denoise_guided",
    "trainer.Composite": "tap gather total within",
    "trainer.Draws": "normal below random branch",
    "trainer.Example": "pixels caption size mask rejected",
    "trainer.Codec": "inputs encode decode scale unscale latent_shape",
    "trainer.PromptEncoder": "inputs inputs_for encode",
    "trainer.NoiseSchedule": "draw timesteps add_noise target clean_latents predicted_noise solver_step between",
    "trainer.LanguageModelFamily": """stock_class denoiser text_encoders stock_lora_models traits encode_text
        join_prompts call_denoiser template_tokenizer codec_class make_noise_schedule guide unguided_scale
        feature_layer feature_map image_tokens_first supported_config latents_per_token published kohya_naming denoise
        generate""",
}


def blocks(page, language):
    return [code for found, code in FENCE.findall(TEXT[page]) if found == language]


def block_with(page, words):
    [code] = [code for code in blocks(page, "python") if words in code]
    return code


def spans(page):
    """The inline code."""
    return re.findall(r"`([^`\n]+)`", FENCE.sub("", TEXT[page]))


def first_column(table):
    """The names in it."""
    return re.findall(r"`(\w+)[^`]*`", "".join(re.findall(r"^\|([^|]*)", table, re.MULTILINE)))


def commands(page):
    """The arguments of each `python -m trainer`, also under torchrun."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines() + spans(page)
    found = [line.partition("-m trainer ")[2] for line in lines if "RUN_DIR" not in line]
    return [shlex.split(arguments, comments=True) for arguments in found if arguments]


def command_with(page, word):
    [arguments] = [arguments for arguments in commands(page) if word in arguments]
    return arguments


def shown_files():
    """A block whose first line is a comment with a path is that file."""
    found = re.findall(r"^```\w+\n(?:# @package.*\n)?# ([\w/]+\.(?:py|yaml))\n", "".join(TEXT.values()), re.MULTILINE)
    codes = [code for text in TEXT.values() for _, code in FENCE.findall(text)]
    return {path: code for path in found for code in codes if f"# {path}\n" in code}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A reader's working directory, with the files that the manual shows, and stand-ins for their data."""
    for path, code in shown_files().items():
        # CONTRIBUTING.md has its files in the package. Here they lie outside it.
        file = tmp_path / re.sub(r"^(trainer/\w+|conf)/", "", path)
        file.parent.mkdir(exist_ok=True)
        outside = re.sub(r"(_target_: )trainer\.\w+\.", r"\1", code)
        file.write_text(outside.replace("path: trainer/", f"path: {ROOT}/trainer/"))
    for name in ("photos", "my_dog", "chosen", "after", "img", "clips", "runs/photo_crops/train"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("prompts.txt", "chats.jsonl", "README.md"):
        (tmp_path / name).touch()
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    multiprocessing.forkserver.ensure_running()  # it finds `tests` through the working directory
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    return tmp_path


@pytest.fixture(scope="module")
def lora_run(tmp_path_factory):
    """Its UNet has a trained part, so the export has both kinds of LoRA."""
    settings = "+experiment=sd_unet_te", "roles.denoiser=lora", "roles.text_encoders=lora", "data.workers=0"
    short = "train.steps=1", "train.batch_size=1", "sample.every=0", "schedule.warmup_steps=0"
    part = "models.unet.parts.last={match: [conv_out], mode: train}"
    return train(*settings, *short, part, f"output_dir={tmp_path_factory.mktemp('run')}", ranks=1).folder


def test_the_architecture_page_is_one_screen_and_shows_the_import_contract():
    page = TEXT["architecture.md"]
    contract = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"][0]
    rows = re.findall(r"^\|[^|]*\| (`.*?) \|", page, re.MULTILINE)
    assert re.findall(r"\w+", " ".join(rows)) == re.findall(r"\w+", " ".join(contract["layers"]))
    assert len(page.splitlines()) <= 50
    for path in re.findall(r"^ {4,}(\w+/\S*)", page, re.MULTILINE):
        assert list((ROOT / "trainer").glob(path.rstrip("/"))), path


def anchors(page):
    titles = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text()))  # `models["name"](...)` is no link
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_leads_to_every_page():
    assert [page.name for page in PAGES[1:] if f"{page.name})" not in TEXT["README.md"]] == []


def test_the_readmes_diff_is_of_the_example_that_is_tested():
    [diff] = blocks("README.md", "diff")
    for script, other in ("plain", "+"), ("sharded", "-"):
        lines = iter(line.strip() for line in (ROOT / f"examples/own_loop/{script}.py").read_text().splitlines())
        shown = [line[1:].strip() for line in diff.splitlines() if line[0] != other and not line.endswith("...")]
        assert [line for line in shown if line not in lines] == []  # in order, since `in` uses the lines up


@each_page
def test_paths_exist(page):
    text = TEXT[page.name]
    paths = re.findall(r"(?<![\w/.])(?:trainer|tests|conf|examples|launch|docker|benchmarks)/[\w/.*-]*\w", text)
    paths += [f"trainer/{path}" for path in re.findall(r"`(\w+/[\w/]+\.py)`", text) if not (ROOT / path).exists()]
    paths += [f"benchmarks/{module}*" for module in re.findall(r"\bbenchmarks\.(\w+)", text)]
    assert [path for path in paths if path not in shown_files() and not list(ROOT.glob(path))] == []
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:^|`)make ([\w-]+)", text, re.MULTILINE)) <= set(targets)


@pytest.mark.parametrize(
    "arguments",
    [pytest.param(found, id=f"{page}-{index}") for page in TEXT for index, found in enumerate(commands(page))],
)
def test_a_command_passes_the_checks_before_launch(arguments, folder, monkeypatch, capsys, request):
    started = []

    def start(*work, **options):
        started.append(work)
        return 0

    def check_sweep(settings, config_dirs):
        compose.hydra_arguments(settings, config_dirs)
        return start(compose.peek(settings, config_dirs))

    monkeypatch.setattr("trainer.cli.launcher.launch", start)
    monkeypatch.setattr("trainer.cli.plan.plan", start)
    monkeypatch.setattr("trainer.cli.saved_run.export_run", start)
    monkeypatch.setattr("trainer.cli.sweep.sweep", check_sweep)
    monkeypatch.setattr("trainer.distributed.devices.local_ranks", lambda backend, devices: 1)  # torch-xla is optional
    if arguments[0] in ("export", "sample"):
        run = request.getfixturevalue("lora_run")
        arguments = [arguments[0], run, *("1" if word == "500" else word for word in arguments[2:])]
    elif "--config-dir" not in arguments and request.node.callspec.id.startswith("CONTRIBUTING"):
        arguments = [*arguments, "--config-dir", "."]
    command(*arguments)
    printed = capsys.readouterr()
    assert started or ({"--help", "--cfg"} & set(arguments) and printed.out)
    assert "warning" not in printed.err


def test_the_yaml_of_models_composes(folder):
    for index, code in enumerate(blocks("models.md", "yaml")):
        (folder / "experiment" / f"shown{index}.yaml").write_text(f"defaults: [sd_unet_te, _self_]\n{code}")
        config = config_of(f"+experiment=shown{index}", config_dir=folder)
        assert set(re.findall(r"^  (\w+):", code, re.MULTILINE)) < set(config.models)


def has(owner, name):
    """Also finds the fields of a dataclass, and the attributes that a class sets on its instances."""
    if hasattr(owner, name):
        return True
    classes = [kind for kind in getattr(owner, "__mro__", ()) if kind.__module__.startswith("trainer.")]
    return any(name in inspect.get_annotations(kind) or f"self.{name}" in inspect.getsource(kind) for kind in classes)


@pytest.fixture(scope="module")
def owners():
    """What the manual calls by these names in Python."""
    pipeline = open_pipeline(config_of("+experiment=sd_unet_te"), with_weights=False)
    parts = {"codec": pipeline.codec, "schedule": pipeline.noise_schedule, "prompt_encoder": pipeline.prompt_encoder}
    classes = {"self": trainer.TextToImage, "models": trainer.Composite, "draws": trainer.Draws}
    return {"pipeline": pipeline, "example": trainer.Example, "sharded": Sharded, **parts, **classes}


@pytest.fixture(scope="module")
def task_keys():
    sources = "".join(file.read_text() for file in ROOT.glob("conf/*/*.yaml"))
    tasks = [pkgutil.resolve_name(name) for name in set(re.findall(r"_target_: (trainer\.tasks\.[\w.]+)", sources))]
    fields = [field for task in tasks if dataclasses.is_dataclass(task) for field in dataclasses.fields(task)]
    return {"_target_", *(field.name for field in fields)}


@each_page
def test_keys_and_attributes_exist(page, owners, task_keys):
    def exists(name):
        first, second = name.split(".")[:2]
        if first == "task":
            return second in task_keys
        return type_at(name) is not None or (first in owners and has(owners[first], second))

    sections = {field.name for field in dataclasses.fields(trainer.Config)} | set(owners)
    text = " ".join(spans(page.name)).replace("<name>", "any").replace("<label>", "any").replace("s.*.", "s.any.")
    names = re.findall(rf"(?<![\w./-])(?:{'|'.join(sections)})(?:\.\w+)+", text)
    others = {"train.log", "train.log.1", "self.seen", "self.training"}
    assert [name for name in names if name not in others and not exists(name)] == []


@each_page
def test_calls_fit_their_signatures(page, owners):
    for span in spans(page.name):
        if re.fullmatch(rf"({'|'.join(owners)})\.\w+\([^.*]*\)", span):
            call = ast.parse(span, mode="eval").body
            owner = owners[call.func.value.id]
            if not hasattr(owner, call.func.attr) and has(owner, call.func.attr):
                continue  # a function that each instance is given
            arguments = [owner] * inspect.isclass(owner) + call.args
            keywords = {keyword.arg: keyword.value for keyword in call.keywords}
            assert inspect.signature(getattr(owner, call.func.attr)).bind(*arguments, **keywords)


@each_page
def test_public_names_exist(page):
    text = re.sub(r"_target_: \S+", "", TEXT[page.name])
    for name in set(re.findall(r"(?<![\w-])trainer(?:\.\w+)+", text)):
        assert pkgutil.resolve_name(name) is not None
    for owner, table in re.findall(r"^\| Of `(trainer\.\w+)`.*\n((?:\|.*\n)+)", text, re.MULTILINE):
        assert [name for name in first_column(table) if not has(pkgutil.resolve_name(owner), name)] == []


def test_the_arguments_and_methods_of_shard_are_all_listed():
    arguments, methods = re.findall(r"^\|---.*\n((?:\|.*\n)+)", TEXT["own-loop.md"], re.MULTILINE)[:2]
    parameters = set(inspect.signature(trainer.shard).parameters)
    assert set(first_column(arguments)) <= parameters <= set(re.findall(r"\w+", TEXT["own-loop.md"]))
    assert [name for name in first_column(methods) if not has(Sharded, name)] == []


def test_released_names_exist():
    for name in RELEASED["trainer"].split():
        assert pkgutil.resolve_name(f"trainer.{name}") is not None
    for owner, names in list(RELEASED.items())[1:]:
        assert [name for name in names.split() if not has(pkgutil.resolve_name(owner), name)] == []


def test_every_python_block_is_run_here():
    """Add a test below with a new one."""
    counts = {page: len(blocks(page, "python")) for page in TEXT}
    expected = {"own-tasks.md": 4, "training.md": 1, "tutorial.md": 1, "lora.md": 1, "experiments.md": 1}
    assert {page: count for page, count in counts.items() if count} == expected | {
        "CONTRIBUTING.md": 2,
        "own-loop.md": 3,
        "evaluation.md": 3,
        "rewards.md": 3,
    }


@pytest.mark.parametrize("mode", ["train", wide("lora")])
def test_the_contributors_job_trains_the_contributors_family(mode, folder):
    settings = *command_with("CONTRIBUTING.md", "+experiment=huber"), "pipeline=bare", f"roles.denoiser={mode}"
    small = "train.batch_size=2", "sample.prompts=a ring", "sample.per_prompt=1", "data.workers=0"
    run = train(*settings, *small, "output_dir=run", ranks=1, config_dir=folder)
    command("plan", "--config-dir", folder, *settings, *small)  # in bf16, which needs the family's traits
    assert [row["grad_norm/unet"] > 0 for row in run.metrics] == [True, True]
    assert list(folder.glob("run/samples/*.png"))
    assert list(folder.glob("run/export/**/*.safetensors"))


def test_the_manuals_own_rollouts_raise_their_reward(folder):
    run = train(*command_with("rewards.md", "task._target_=guess.Guess")[2:], "output_dir=run", config_dir=folder)
    rewards = [row["metric/reward"] for row in run.metrics]
    assert sum(rewards[-10:]) / 10 > -1 > rewards[0]  # the noise alone costs 0.8


@pytest.mark.smoke
def test_a_task_of_ones_own_trains_from_python(folder, forked_ranks):
    names = {"__name__": "__main__"}
    exec(block_with("own-tasks.md", "trainer.train("), names)
    losses = [row["loss"] for row in read_metrics(names["folder"])]
    assert losses[-1] < 0.1 * losses[0]


def test_phases_state_and_an_optimizer_of_ones_own(folder):
    methods = block_with("own-tasks.md", "def phases") + block_with("own-tasks.md", "def state_dict")
    methods += textwrap.dedent("""
        baseline, rows = 0.5, 0

        def loss(self, models, batch, phase):
            self.rows += len(batch["x"])
            return trainer.mean_per_sample((models[phase](batch["x"]) - self.baseline) ** 2)
    """)
    header = "import double, trainer\n\nclass Both(double.Double):\n"
    (folder / "both.py").write_text(header + textwrap.indent(methods, "    "))
    line = "{_target_: torch.nn.Linear, args: {in_features: 1, out_features: 4}, mode: train, lr: 0.01}"
    models = f"+models.critic={line}", f"+models.student={line}"
    settings = "+experiment=custom", "task._target_=both.Both", "optimizer._target_=sign.Sign", "train.batch_size=4"
    run = train(*settings, *models, "train.steps=5", "data.workers=0", "output_dir=run", config_dir=folder)
    assert ["grad_norm/student" in row for row in run.metrics] == [False] * 4 + [True]
    assert run.losses[3] < run.losses[0]
    assert torch.load(folder / "run/export/task_state.pt") == {"baseline": 0.5, "rows": (5 + 1) * 4}


def test_metrics_a_scorer_and_a_callback_of_ones_own(folder):
    (folder / "numbers.txt").write_text("5\n9\n20\n")
    settings = command_with("evaluation.md", "task._target_=ranked.Ranked")[2:]
    settings += command_with("evaluation.md", "+callbacks.target.loss=0.5")[3:]
    last = train(*settings, "train.steps=200", "data.workers=0", "output_dir=run", ranks=1, config_dir=folder).metrics[
        -1
    ]
    assert last["step"] < 200 and last["smoothed_loss"] < 0.5
    assert last["validation/spearman"] == pytest.approx(1, abs=1e-4)
    exec(block_with("evaluation.md", "def contrast"), names := {})
    assert names["contrast"](images=[Image.new("RGB", (2, 2))], prompts=[""]) == [0]


def run_own_loop_blocks():
    generator, critic, head = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1), torch.nn.Linear(2, 2)
    head.register_buffer("seen", torch.zeros(()))
    vq = torch.nn.Sequential(OrderedDict(quantizer=torch.nn.Linear(2, 2)))
    unet = UNet2DModel(
        block_out_channels=[8], down_block_types=["DownBlock2D"], up_block_types=["UpBlock2D"], norm_num_groups=4
    )
    models = {"generator": generator, "critic": critic, "head": head, "vq": vq, "unet": unet}
    names = {"trainer": trainer, "models": models, **models}
    sharded = names["sharded"] = eval(block_with("own-loop.md", "trainer.shard("), names)
    for name in ("generator", "critic"):
        names[f"{name}_optimizer"] = torch.optim.SGD(models[name].parameters(), lr=0.1)
    names |= {"noise": torch.ones(2, 2), "real": torch.zeros(2, 2), "generator_loss": lambda fake: -fake.mean()}
    names["critic_loss"] = lambda real, fake: (fake - real).mean()
    before = {name: sharded.state_dict(name).get("weight") for name in ("generator", "critic")}
    exec(block_with("own-loop.md", "critic_optimizer"), names)
    exec(block_with("own-loop.md", "save_pretrained"), names)
    return [(weight, sharded.state_dict(name).get("weight")) for name, weight in before.items()]


def test_the_lines_of_a_loop_of_ones_own(folder):
    for before, after in run_function(run_own_loop_blocks, 2).results[0]:
        assert not torch.equal(before, after)
    _, loading = UNet2DModel.from_pretrained(folder / "unet", output_loading_info=True)
    assert not loading["missing_keys"]


def test_an_exported_lora_loads(lora_run, folder):
    (folder / "runs/my_dog").symlink_to(lora_run)
    (folder / "export").symlink_to(lora_run / "export")
    code = block_with("tutorial.md", "load_lora_weights").replace('"cuda"', '"cpu"')
    code = code.replace("stable-diffusion-v1-5/stable-diffusion-v1-5", str(BUNDLED / "pipeline"))
    names = {}
    exec(code.replace('").images', '", num_inference_steps=1).images'), names)
    assert Image.open("dog.png").size == (32, 32)
    exec(block_with("lora.md", "PeftModel"), names)
    assert names["pipe"].text_encoder.peft_config
    assert names["pipe"].unet.peft_config


@pytest.mark.wide
def test_an_exported_chat_adapter_loads(folder):
    short = "train.steps=1", "train.batch_size=1", "sample.every=0", "data.workers=0"
    train("+experiment=vlm_chat", "models.vlm.mode=lora", *short, "output_dir=runs/mine", ranks=1)
    code = block_with("experiments.md", "PeftModel")
    names = {}
    exec(code.replace("HuggingFaceTB/SmolVLM-256M-Instruct", str(BUNDLED / "vlm")), names)
    assert names["model"].peft_config
    assert names["processor"].chat_template
