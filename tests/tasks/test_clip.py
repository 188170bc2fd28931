"""`clip` against the pseudocode of its paper, in a plain loop."""

import json
import math

import pytest
import torch
import transformers
from peft import PeftModel
from PIL import Image
from torch.nn.functional import cross_entropy, normalize
from transformers import AutoProcessor, CLIPConfig, CLIPModel

from tests.support import reference
from tests.support.compare import assert_close, assert_metrics
from tests.support.experiments import BUNDLED
from tests.support.ranks import command, config_of, train
from trainer import InputError
from trainer.families.base import open_pipeline
from trainer.training.assembly import set_up_task

STEPS = reference.batches(15, 6, 6)  # the short batch has three rows, and so has negatives


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    for index in range(15):
        levels = torch.randint(256, (2, 2, 3), generator=torch.Generator().manual_seed(index), dtype=torch.uint8)
        Image.fromarray(levels.numpy()).resize((32, 32)).save(folder / f"{index:03d}.png")
        (folder / f"{index:03d}.txt").write_text(f"{'a red circle ' * (index % 7)}{index}")  # some are too long
    return folder


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clip")
    torch.manual_seed(0)
    CLIPModel(CLIPConfig.from_pretrained(BUNDLED / "clip")).save_pretrained(folder)
    AutoProcessor.from_pretrained(BUNDLED / "clip").save_pretrained(folder)
    return folder


@pytest.fixture
def job(pairs, checkpoint, tmp_path):
    return [
        *("+experiment=clip", "pipeline=clip", f"models.clip.path={checkpoint}", "models.clip.lr=1e-3", "backend=cpu"),
        *(f"data.path={pairs}", "data.resolution=32", "data.workers=0", "train.steps=6", "train.batch_size=6"),
        *(f"train.max_grad_norm={reference.MAX_NORM}", f"optimizer.eps={reference.EPS}", "schedule.warmup_steps=3"),
        *("sample.every=0", "backend.shared_memory=false", f"output_dir={tmp_path / 'run'}"),
    ]


def fit(model, pairs, most=100):
    files = sorted(pairs.glob("*.png"))
    inputs = AutoProcessor.from_pretrained(BUNDLED / "clip")(
        text=[file.with_suffix(".txt").read_text() for file in files],
        images=list(map(Image.open, files)),
        padding=True,
        truncation=True,
        return_tensors="pt",
    )
    groups = [{"params": [p for p in model.parameters() if p.ndim]}, {"params": [model.logit_scale], "weight_decay": 0}]
    optimizer, rows = torch.optim.AdamW(groups, eps=reference.EPS), []
    for step, (_, indices) in enumerate(STEPS):
        model.logit_scale.data.clamp_(max=math.log(most))
        seen = model.vision_model(inputs["pixel_values"][indices]).pooler_output
        read = model.text_model(inputs["input_ids"][indices], inputs["attention_mask"][indices]).pooler_output
        logits = normalize(model.visual_projection(seen)) @ normalize(model.text_projection(read)).T
        logits, labels = logits * model.logit_scale.exp(), torch.arange(len(indices))
        loss = (cross_entropy(logits, labels) + cross_entropy(logits.T, labels)) / 2
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), reference.MAX_NORM)
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * reference.warm_cosine(step, len(STEPS))
        optimizer.step()
        rows.append({"loss": loss.item(), "grad_norm": norm.item()})
    model.logit_scale.data.clamp_(max=math.log(most))
    return rows, model


@pytest.fixture(scope="module")
def plain(checkpoint, pairs):
    return fit(CLIPModel.from_pretrained(checkpoint), pairs)


def check(run, plain):
    assert_metrics(run, plain[0])
    assert_close(CLIPModel.from_pretrained(run.folder / "export" / "clip"), plain[1])


def test_matches_plain_pytorch_on_one_device(job, plain):
    check(run := train(*job, ranks=1), plain)
    assert "are cut to the model's 16 tokens" in run.output
    assert run.metrics[-1]["metric/logit_scale"] != pytest.approx(run.metrics[0]["metric/logit_scale"], abs=1e-3)


def test_matches_on_two_ranks_with_accumulation_and_resumed_on_three(job, plain):
    train(*job, "train.micro_batch_size=2", "train.stop_at=4", "sample.every=2")
    check(train(*job, ranks=3), plain)


@pytest.mark.wide
@pytest.mark.parametrize(
    "layout", ["fsdp.engine=fsdp1", "fsdp.strategy=replicate", "fsdp.activation_checkpointing=true"]
)
def test_matches_on_other_layouts(layout, job, plain):
    check(train(*job, layout, "train.micro_batch_size=2", "sample.every=4"), plain)


@pytest.mark.parametrize("engine", ["fsdp2", pytest.param("fsdp1", marks=pytest.mark.wide)])
def test_random_towers_that_start_above_the_cap_on_the_scale_come_down(engine, job, pairs):
    model = reference.seeded("clip", lambda: CLIPModel(CLIPConfig.from_pretrained(BUNDLED / "clip")))
    settings = f"models.clip.path={BUNDLED / 'clip'}", "pipeline.random_weights=true", "task.max_logit_scale=10"
    check(run := train(*job, *settings, f"fsdp.engine={engine}"), fit(model, pairs, most=10))
    assert run.metrics[-1]["metric/logit_scale"] < 9.99


@pytest.mark.wide
def test_siglip_keeps_its_own_loss(job, pairs, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(BUNDLED / "clip")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = sizes | {"vocab_size": len(tokenizer), "max_position_embeddings": 16}
    torch.manual_seed(0)
    config = transformers.SiglipConfig(text_config=text, vision_config=sizes | {"image_size": 32})
    model = transformers.SiglipModel(config)
    model.logit_scale.data.fill_(4.7)  # above CLIP's cap, as in the published models
    model.logit_bias.data.fill_(-12)
    images = transformers.SiglipImageProcessorPil(size={"height": 32, "width": 32})
    processor = transformers.SiglipProcessor(images, tokenizer)
    for part in (model, processor):
        part.save_pretrained(tmp_path / "siglip")
    files = sorted(pairs.glob("*.png"))
    captions = [file.with_suffix(".txt").read_text() for file in files]
    inputs = processor(
        list(map(Image.open, files)), captions, padding="max_length", truncation=True, return_tensors="pt"
    )

    def loss(positions, indices):
        return model(inputs["input_ids"][indices], inputs["pixel_values"][indices], return_loss=True).loss

    rows = reference.fit({"clip": model}, {"clip": 1e-3}, [(["clip"], loss)], STEPS)
    same_decay = "models.clip.parts.temperature.weight_decay=0.01"
    run = train(
        *job, f"models.clip.path={tmp_path / 'siglip'}", same_decay, "train.micro_batch_size=2", "sample.every=6"
    )
    assert_metrics(run, rows, tolerance=2e-4)  # the loss starts at 80
    assert_close(transformers.SiglipModel.from_pretrained(run.folder / "export" / "clip"), model)


def test_a_lora_and_its_temperature_open_with_peft(job, checkpoint, pairs):
    model = CLIPModel.from_pretrained(checkpoint)
    reference.add_lora("clip", model, ["q_proj"], 2, 2)
    model.logit_scale.requires_grad_()
    run = train(*job, "models.clip.mode=lora", "models.clip.lora.rank=2", "models.clip.lora.targets=[q_proj]")
    assert_metrics(run, fit(model, pairs)[0])
    opened = PeftModel.from_pretrained(CLIPModel.from_pretrained(checkpoint), run.folder / "export" / "clip_lora")
    assert_close(opened.base_model.model, model)


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("data.resolution=64", "data.resolution=32"),
        ("data.buckets=true", "square images"),
        ("train.batch_size=1", "at least 2"),
        ("pipeline.processor_args.do_resize=false", "does not apply"),
        (f"models.clip.path={BUNDLED / 'vlm'}", "must be a CLIPModel"),
    ],
    ids=["resolution", "buckets", "batch", "processor", "class"],
)
def test_a_setting_that_cannot_work_is_refused(setting, words, job):
    config = config_of(*job, setting)
    with pytest.raises(InputError, match=words):
        set_up_task(config, open_pipeline(config))


def test_plan_counts_the_passes_that_accumulation_adds(capsys):
    gathers = []
    for rows in (16, 8):
        command("plan", "+experiment=clip", "devices=2", f"train.micro_batch_size={rows}", "--json")
        gathers.append(json.loads(capsys.readouterr().out)["collectives"]["all_gather"])
    assert gathers[1] > 2 * gathers[0] > 0
