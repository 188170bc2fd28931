"""`dmd2`, `lcm`, `dpo` and `repa`, against plain PyTorch and the stock pipelines."""

import functools
import json

import pytest
import torch
from diffusers import StableDiffusion3Pipeline
from safetensors.torch import load_file
from transformers import Dinov2Config, Dinov2Model

from tests.support import families, language_families, papers, reference, tiny
from tests.support.compare import assert_metrics, difference
from tests.support.faults import BeforeStep
from tests.support.marks import wide
from tests.support.ranks import command, config_of, run_job, sample, train
from trainer.cli.job import Job
from trainer.config.compose import compose
from trainer.config.overrides import parse
from trainer.errors import InputError
from trainer.families.base import open_pipeline
from trainer.fields import allow_imports
from trainer.training.assembly import set_up_task

STEPS = 6


@pytest.fixture(scope="module")
def folder_of(base, tmp_path_factory):
    @functools.cache
    def save(name):
        if name in language_families.FAMILIES:
            return language_families.FAMILIES[name].save(tmp_path_factory.mktemp(name))
        torch.manual_seed(0)
        families.FAMILIES[name][0]().save_pretrained(folder := tmp_path_factory.mktemp(name))
        return folder

    allow_imports([str(language_families.EXAMPLE)])
    return save


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    """The rejected images, or the sources of edits."""
    return tiny.write_images(tmp_path_factory.mktemp("others"), 14)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    torch.manual_seed(0)
    config = Dinov2Config(hidden_size=12, num_hidden_layers=1, num_attention_heads=2, image_size=12, patch_size=3)
    Dinov2Model(config).save_pretrained(folder := tmp_path_factory.mktemp("encoder"))
    return folder


@pytest.fixture
def settings_of(folder_of, others, encoder, settings):
    def make(job, family="sd15", *, lora=False):
        denoiser = "unet" if family in ("sd15", "sdxl") else "transformer"
        trained = [denoiser, *{"dmd2": ["critic"], "dmd2_gan": ["critic"]}.get(job, [])]
        dmd2 = ["task.steps=2", "task.student_every=2", f"task.guidance={papers.GUIDANCE}"]
        own = {
            "dmd2": dmd2,
            "dmd2_gan": [*dmd2, "task.gan_weight=0.5", "task.discriminator_weight=0.25"],
            "lcm": [f"task.guidance={papers.GUIDANCE}", "task.huber_c=0.1", "models.target.ema=0.6"],
            "dpo": ["task.beta=20", f"data.rejected_path={others}"],
            "repa": [f"models.encoder.path={encoder}", "task.encoder_size=12", "models.projector.args.width=6"],
        }[job]
        own += ["models.discriminator.args.width=8"] * (job == "dmd2_gan")
        for name in [*trained, *{"dmd2_gan": ["discriminator"], "repa": ["projector"]}.get(job, [])]:
            own.append(f"models.{name}.lr={papers.RATE}")
        for name in trained * lora:
            own += ["roles.denoiser=lora", f"models.{name}.lora.rank=2", f"models.{name}.lora.targets=[to_q,to_v]"]
        own += [f"pipeline.t5_tokens={families.T5_TOKENS}"] * (family in ("sd3", "flux"))
        own += [f"pipeline.prompt_tokens={language_families.PROMPT_TOKENS}"] * (family in language_families.FAMILIES)
        own += [f"data.conditioning_path={others}"] * (family == "qwen_image_edit")
        kept = [setting for setting in settings if not setting.startswith(("+experiment", "pipeline", "models"))]
        start = [f"+experiment={job}", f"pipeline={family}", f"pipeline.path={folder_of(family)}"]
        return [*start, *kept, f"train.steps={STEPS}", *dict.fromkeys(own)]

    return make


@pytest.fixture
def by_the_paper(folder_of, images, others, encoder):
    def fit(job, family_name="sd15", *, lora=False):
        if family_name == "sd3":
            family = papers.Flow(reference.load(folder_of("sd3"), kind=StableDiffusion3Pipeline))
        else:
            family = papers.NoisePrediction(reference.load(folder_of("sd15")))
        options = {} if job == "repa" else {"lora": lora}
        if job == "dmd2_gan":
            options["head"] = reference.seeded("discriminator", papers.discriminator_head)
        elif job == "dpo":
            options["rejected"] = reference.read_folder(others)[0]
        elif job == "repa":
            options["projector"] = reference.seeded("projector", papers.projector_head)
            options["encoder"] = Dinov2Model.from_pretrained(encoder).requires_grad_(False)
        method = getattr(papers, job.removesuffix("_gan"))
        rows = method(family, *reference.read_folder(images), reference.batches(13, 6, STEPS), **options)
        return rows, family

    return fit


def opened(run):
    """By the lines that the run prints."""
    scope = {}
    exec("\n".join(line.strip() for line in run.output.split("Load the model with:")[1].splitlines()), scope)
    return scope["pipe"]


def assert_matches(run, rows, family):
    assert [row["loss"] for row in run.metrics] == pytest.approx([row["loss"] for row in rows], rel=2e-4)
    assert_metrics(run, rows, tolerance=2e-4 * max(1, *run.losses))
    found, wanted = (getattr(pipe, family.name).state_dict() for pipe in (opened(run), family.pipe))
    found = {name.replace("default_0", "default"): value for name, value in found.items()}
    torch.testing.assert_close(found, wanted, atol=5e-5, rtol=0)


@pytest.mark.parametrize(
    ("job", "family", "lora"),
    [
        *[("dmd2_gan", "sd15", True), ("lcm", "sd15", False), ("dpo", "sd15", True), ("repa", "sd15", False)],
        *[wide("dmd2", "sd15", False), wide("dmd2_gan", "sd15", False), wide("lcm", "sd15", True)],
        *[wide("dpo", "sd15", False), wide("dmd2_gan", "sd3", False), wide("lcm", "sd3", True)],
        *[wide("dpo", "sd3", False), wide("repa", "sd3", False)],
    ],
)
def test_follows_its_paper_on_any_layout(job, family, lora, settings_of, by_the_paper, tmp_path):
    """Each epoch ends with a batch of one."""
    settings, wanted = settings_of(job, family, lora=lora), by_the_paper(job, family, lora=lora)
    assert_matches(train(*settings, f"output_dir={tmp_path / 'alone'}", ranks=1), *wanted)
    sharded = [*settings, "fsdp.small_params=0", f"fsdp.activation_checkpointing={lora}"]
    train(*sharded, "train.micro_batch_size=2", "train.stop_at=3")
    run = train(*sharded, "data.cache=true", "fsdp.wrap_policy=whole", ranks=3)
    assert_matches(run, *wanted)
    assert not [path for name in ("teacher", "critic", "target") for path in run.folder.glob(f"export/{name}*")]


@pytest.mark.parametrize(
    ("job", "lora", "layout"),
    [
        ("lcm", False, "fsdp.strategy=grad_op"),
        wide("lcm", True, "fsdp.strategy=replicate"),
        wide("lcm", False, "fsdp.engine=fsdp1 fsdp.strategy=grad_op"),
        wide("lcm", True, "fsdp.offload=true"),
        wide("dmd2", True, "fsdp.engine=fsdp1"),
        wide("dmd2_gan", False, "fsdp.strategy=grad_op"),
        wide("dmd2", True, "fsdp.strategy=grad_op fsdp.prefetch=1"),
    ],
)
def test_no_copy_is_stale_under_another_strategy(job, lora, layout, settings_of, by_the_paper):
    run = train(*settings_of(job, lora=lora), "fsdp.wrap_policy=whole", "train.micro_batch_size=2", *layout.split())
    assert_matches(run, *by_the_paper(job, lora=lora))
    assert ("each hold the same frozen weights" in run.output) == (lora and "fsdp1" in layout)


def _cases_of_families():
    for family in ["sdxl", "flux", *language_families.FAMILIES]:
        for job in ("dmd2_gan", "lcm", "dpo", "repa"):
            if (job, family) != ("dpo", "qwen_image_edit"):
                yield (job, family) if (job, family) == ("dmd2_gan", "flux") else wide(job, family)


@pytest.mark.parametrize(("job", "family"), list(_cases_of_families()))
def test_trains_every_family_alike_on_one_and_two_ranks(job, family, settings_of, tmp_path):
    def run(ranks, *more):
        settings = [*settings_of(job, family, lora=True), "train.steps=2", f"output_dir={tmp_path / str(ranks)}", *more]
        return run_job(Job(compose(list(map(parse, settings)), [language_families.EXAMPLE])), ranks)

    alone = run(1, "sample.every=2", "sample.steps=2", "sample.per_prompt=1")
    assert run(2, "data.cache=true", "fsdp.small_params=0").losses == pytest.approx(alone.losses, rel=1e-4)
    adapter = load_file(alone.folder / "export" / "pytorch_lora_weights.safetensors")
    assert any(value.any() for name, value in adapter.items() if "lora_B" in name)


@pytest.mark.parametrize("lora", [True, wide(False)])
def test_a_students_samples_are_those_of_the_stock_scheduler(lora, settings_of):
    run = train(*settings_of("lcm", lora=lora), "train.steps=1", ranks=1)
    assert "num_inference_steps=4, guidance_scale=1)" in run.output
    pipe = opened(run)
    assert type(pipe.scheduler).__name__ == "LCMScheduler"
    [ours] = sample(run, "sample.prompts=big owl", "sample.per_prompt=1", ranks=1)
    [stock] = pipe("big owl", num_inference_steps=4, guidance_scale=1, generator=torch.manual_seed(0)).images
    assert difference(ours, stock) <= 1


def test_dmd2_needs_only_prompts_unless_it_has_a_discriminator(settings_of, by_the_paper, images, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("\r\n\r\n".join(reference.read_folder(images)[1]), "utf-8-sig")
    assert_matches(train(*settings_of("dmd2"), f"data.path={prompts}", ranks=1), *by_the_paper("dmd2"))
    refused = train(
        *settings_of("dmd2_gan"), f"data.path={prompts}", f"output_dir={tmp_path / 'gan'}", ranks=1, status=2
    )
    assert "holds only text, and this experiment trains on images" in refused.output


@pytest.mark.parametrize(
    ("job", "setting", "message"),
    [
        ("lcm", "task.solver_steps=51", "at most 50 steps"),
        ("lcm", "roles.text_encoders=train", "does not train text_encoder"),
        ("lcm", "models.target.ema_of=teacher", "which is not trained"),
        ("lcm", "models.target.ema=false", "needs a decay"),
        ("lcm", "models.unet.export=false", "needs all its own models"),
        ("dmd2", "models.teacher.copy_of=unte", "Did you mean .?unet"),
        ("dmd2", "models.teacher.copy_of=teacher", "leads in a circle"),
        ("dmd2", "models.teacher.path=elsewhere", "takes its class and weights from"),
        ("dmd2", "task.min_timestep=990", "must be below task.max_timestep"),
        ("repa", "task.encoder_std=[1,1]", "a list of 3 numbers"),
    ],
)
def test_what_cannot_work_is_refused_early(job, setting, message, settings_of):
    with pytest.raises(InputError, match=message):
        config = config_of(*settings_of(job), setting)
        set_up_task(config, open_pipeline(config))


def planned(capsys, *settings, status=0):
    capsys.readouterr()
    command("plan", *settings, "devices=2", "precision=fp32", "--json", status=status)
    return json.loads(capsys.readouterr().out)


@pytest.mark.smoke
@pytest.mark.parametrize("job", ["dmd2_gan", wide("lcm"), wide("dpo")])
def test_plan_holds_one_base_for_all_roles(job, settings_of, capsys):
    def sizes(plan):
        return {name: sum(unit["parameters"] for unit in model["units"]) for name, model in plan["models"].items()}

    shared = planned(capsys, *settings_of(job, lora=True), "fsdp.small_params=0")
    roles = [name for name, model in shared["models"].items() if model["base_holder"] == "unet"]
    base = min(sizes(shared)[name] for name in roles)
    once = sum(size - base * (name in roles) for name, size in sizes(shared).items()) + base
    assert len(roles) == (2 if job == "dpo" else 3)
    assert shared["device"]["weights"] == pytest.approx(4 * once / 2, rel=0.1)


def test_a_budget_moves_copies_together(settings_of, capsys):
    """Or sharing would end, and an EMA's shards would not lie beside its source's."""
    plan = planned(capsys, *settings_of("lcm", lora=True), "--budget", "1GB")
    assert {"models.unet.strategy=replicate", "models.teacher.strategy=replicate"} <= set(plan["overrides"])
    assert not any("target" in override for override in plan["overrides"])
    assert {plan["models"][name]["base_holder"] for name in ("unet", "teacher", "target")} == {"unet"}


def assert_one_base(stepper):
    """Of the tensors that FSDP all-gathers from."""
    engine, places = stepper._engine, {}
    for name in ("unet", "teacher", "critic"):
        units = [unit for unit in engine._groups if unit.plan.name == name]
        held = [pair for unit in units for pair in unit.padded_shards().items()]
        held = held or [(parameter, parameter) for parameter in engine.parameters(name).values()]
        places[name] = {shard.data_ptr() for parameter, shard in held if not parameter.requires_grad}
    assert len(places["unet"]) > 100
    assert places["unet"] == places["teacher"] == places["critic"]


@pytest.mark.parametrize(
    ("ranks", "more"), [(3, []), wide(1, []), wide(2, ["precision=bf16", "models.unet.quantize=int8"])]
)
def test_lora_roles_share_the_memory_of_their_base(ranks, more, settings_of):
    settings = [*settings_of("dmd2", lora=True), "train.steps=3", "fsdp.wrap_policy=whole", *more]
    run = train(
        *settings, "models.critic.lora.targets=[to_k]", ranks=ranks, prepare=BeforeStep(3, None, assert_one_base)
    )
    assert "lora, on unet" in run.output
