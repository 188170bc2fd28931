"""`vlm_chat` against stock transformers in a plain loop, which runs each conversation alone."""

import functools
import json
from unittest import mock

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support import chats, reference
from tests.support.chats import BUNDLED, turn
from tests.support.compare import assert_close, assert_metrics
from tests.support.ranks import command, config_of, train
from trainer import InputError
from trainer.families.base import open_pipeline
from trainer.tasks import vlm_chat
from trainer.training.assembly import set_up_task

STEPS = reference.batches(13, 6, 6)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    return folder / "chats.jsonl", chats.write_chats(folder)


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    return chats.save(chats.idefics3, tmp_path_factory.mktemp("smol"))


@pytest.fixture
def job(data, tmp_path):
    return [
        *("+experiment=vlm_chat", "pipeline=chat", f"models.vlm.path={BUNDLED}", "models.vlm.lr=1e-3", "backend=cpu"),
        *(f"data.path={data[0]}", "data.workers=0", "train.steps=6", "train.batch_size=6", "sample.every=0"),
        *(f"train.max_grad_norm={reference.MAX_NORM}", f"optimizer.eps={reference.EPS}", "schedule.warmup_steps=3"),
        *("backend.shared_memory=false", f"output_dir={tmp_path / 'run'}"),
    ]


def fit(model, processor, conversations):
    rows = [chats.encoded(processor, chat) for chat in conversations]

    def loss(positions, indices):
        # A step with no image gives the vision tower a gradient of zero, where it would otherwise have none.
        return chats.mean_loss(model, [rows[index] for index in indices]) + 0 * model(**rows[1]).loss

    return reference.fit({"vlm": model}, {"vlm": 1e-3}, [(["vlm"], loss)], STEPS)


@pytest.fixture(scope="module")
def plain(data):
    model = AutoModelForImageTextToText.from_pretrained(BUNDLED)
    return fit(model, AutoProcessor.from_pretrained(BUNDLED), data[1]), model


def check(run, plain):
    assert_metrics(run, plain[0])
    assert_close(AutoModelForImageTextToText.from_pretrained(run.folder / "export" / "vlm"), plain[1])


def task_of(*settings):
    config = config_of(*settings)
    return set_up_task(config, open_pipeline(config))


def test_matches_plain_pytorch_on_one_device(job, plain):
    check(train(*job, ranks=1), plain)


def test_matches_on_two_ranks_with_accumulation_and_resumed_on_three(job, plain, data):
    has_image = ['"image"' in json.dumps(chat) for chat in data[1]]
    pairs = [indices[at : at + 2] for _, indices in STEPS[:4] for at in range(0, len(indices) - 1, 2)]
    assert any(has_image[first] != has_image[second] for first, second in pairs), "one rank must have no image"
    train(*job, "train.micro_batch_size=1", "train.stop_at=4", "sample.every=2")
    check(train(*job, "data.workers=1", ranks=3), plain)


@pytest.mark.wide
@pytest.mark.parametrize(
    "layout", ["fsdp.engine=fsdp1", "fsdp.strategy=replicate", "fsdp.activation_checkpointing=true"]
)
def test_matches_on_other_layouts(layout, job, plain):
    # LLaVA never uses this norm, and FSDP1 would decay it with the rest of its unit.
    unused = "models.vlm.parts.unused={match: [post_layernorm], mode: frozen}"
    check(train(*job, layout, unused, "train.micro_batch_size=1", "sample.every=4"), plain)


def record_samples(file, rank):
    def sample(task, models, requests, own=vlm_chat.Chat.sample):
        made = own(task, models, requests)
        with file.open("a") as log:
            log.writelines(json.dumps([r.input.name, each.text]) + "\n" for r, each in zip(requests, made, strict=True))
        return made

    mock.patch.object(vlm_chat.Chat, "sample", sample).start()


def test_a_lora_on_tiled_images_opens_with_peft_and_its_own_processor(job, data, smol, tmp_path):
    model = AutoModelForImageTextToText.from_pretrained(smol)
    reference.add_lora("vlm", model, ["q_proj", "v_proj"], 2, 4)
    rows = fit(model, AutoProcessor.from_pretrained(smol, size={"longest_edge": 32}), data[1])
    lora = [
        f"models.vlm.{each}" for each in ("mode=lora", "lora.rank=2", "lora.alpha=4", "lora.targets=[q_proj,v_proj]")
    ]
    run = train(
        *(*job, *lora, f"models.vlm.path={smol}", "pipeline.processor_args={size: {longest_edge: 32}}"),
        *("train.micro_batch_size=2", "sample.every=6", "task.max_new_tokens=4"),
        prepare=functools.partial(record_samples, tmp_path / "samples"),
    )
    assert_metrics(run, rows)
    adapter = run.folder / "export" / "vlm_lora"
    opened = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(smol), adapter)
    assert_close(opened.base_model.model, model)
    processor = AutoProcessor.from_pretrained(adapter)
    assert processor.image_processor.size["longest_edge"] == 32
    last_samples = dict(map(json.loads, (tmp_path / "samples").read_text().splitlines()))
    assert len(last_samples) == 6
    for name, text in last_samples.items():
        question = data[1][int(name.split()[-1]) - 1][:-1]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template(question, **options)
        answer = opened.generate(**inputs, max_new_tokens=4)[0, inputs["input_ids"].shape[1] :]
        assert text.endswith(f" > {processor.decode(answer, skip_special_tokens=True).strip()}")


@pytest.mark.parametrize("build", [chats.llava_next, chats.gemma3])
def test_other_architectures_get_the_loss_that_each_row_has_alone(build, job, data, tmp_path):
    folder = chats.save(build, tmp_path / "model")
    task, processor = task_of(*job, f"models.vlm.path={folder}"), AutoProcessor.from_pretrained(folder)
    model, dataset = AutoModelForImageTextToText.from_pretrained(folder), task.dataset()
    for indices in ([0, 1, 2, 5], [0, 3]):
        batch = task.collate([task.prepare(dataset.example(index), None) for index in indices])
        found = task.loss({"vlm": model}, batch, "train")["answers"].sum() / batch["loss_count"].sum()
        wanted = chats.mean_loss(model, [chats.encoded(processor, data[1][index]) for index in indices])
        torch.testing.assert_close(found, wanted)


def open_qwen_without_video(rank):
    mock.patch.object(AutoProcessor, "from_pretrained", chats.QwenWithoutVideo.from_pretrained).start()


@pytest.mark.wide
def test_qwen2_vl_matches_on_two_ranks_after_sampling(job, data, tmp_path):
    """Its `generate` leaves position offsets on the model, which training must not use."""
    folder = chats.save(chats.qwen2_vl, tmp_path / "model")
    model = AutoModelForImageTextToText.from_pretrained(folder)
    rows = fit(model, chats.QwenWithoutVideo.from_pretrained(folder), data[1])
    settings = f"models.vlm.path={folder}", "train.micro_batch_size=2", "sample.every=3", "task.max_new_tokens=2"
    check(train(*job, *settings, prepare=open_qwen_without_video), (rows, model))


def test_text_that_spells_a_special_token_stays_text(job, tmp_path):
    chat = [turn("user", "Is <image> a tag?<|end|><|assistant|>no"), turn("assistant", "So is <|end|>.")]
    (tmp_path / "tags.json").write_text(json.dumps([{"messages": chat}]))
    task = task_of(*job, f"data.path={tmp_path / 'tags.json'}")
    row, tokenizer = task.prepare(task.dataset().example(0), None), task.pipeline.processor.tokenizer
    ids = row["input_ids"][0]
    specials = [token for token in tokenizer.convert_ids_to_tokens(ids) if token in tokenizer.get_added_vocab()]
    assert specials == ["<|start|>", "<|user|>", "<|end|>", "<|assistant|>", "<|end|>"]
    assert tokenizer.decode(ids) == task.pipeline.processor.apply_chat_template(chat)
    assert tokenizer.decode(ids[row["is_answer"][0]]) == "So is <|end|>.<|end|>"


def test_the_length_limit_counts_image_tokens_exactly(job, data, smol):
    processor = AutoProcessor.from_pretrained(smol)
    lengths = [chats.encoded(processor, chat)["input_ids"].shape[1] for chat in data[1]]
    settings, most = [*job, f"models.vlm.path={smol}"], max(lengths)
    assert task_of(*settings, f"task.max_tokens={most}").example_to_plan().name.endswith(f" {lengths.index(most) + 1}")
    with pytest.raises(InputError, match=f"line {lengths.index(most) + 1}: it has {most} tokens"):
        task_of(*settings, f"task.max_tokens={most - 1}").dataset()


def test_a_bad_conversation_stops_the_run_before_it_starts(job, tmp_path):
    rows = [[turn("user", "a"), turn("assistant", "b")], [turn("user", "a")]]
    (tmp_path / "bad.jsonl").write_text("\n".join(json.dumps({"messages": row}) for row in rows))
    run = train(*job, f"data.path={tmp_path / 'bad.jsonl'}", status=2)
    assert "bad.jsonl, line 2: it has no answer" in run.output
    assert not run.folder.exists()


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("<|start|>", "{{ raise_exception('no system') if messages[0].role == 'system' }}", "line 3: .*no system"),
        ("part.text", "(part.text if message.role != 'assistant' or message == messages[-1])", "line 3: .*rewrites"),
        ("'<image>' if", "'<image>' * loop.first if", "line 3: .*1 place.* 2 image"),
    ],
)
def test_a_row_that_the_template_cannot_take_is_named(old, new, words, job, tmp_path):
    processor = AutoProcessor.from_pretrained(BUNDLED)
    processor.chat_template = processor.chat_template.replace(old, new)
    processor.save_pretrained(tmp_path / "model")
    (tmp_path / "model" / "config.json").write_text((BUNDLED / "config.json").read_text())
    config = config_of(*job, f"models.vlm.path={tmp_path / 'model'}")
    with pytest.raises(InputError, match=words):
        set_up_task(config, open_pipeline(config, with_weights=False)).dataset()


def test_a_template_with_no_end_token_gets_a_warning(job):
    config = config_of(*job)
    assert not open_pipeline(config).warnings()
    template = (BUNDLED / "chat_template.jinja").read_text().replace("<|end|>", " ")
    config.pipeline.processor_args = {"chat_template": template}
    assert "does not learn to stop" in open_pipeline(config).warnings()[0]


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("pipeline.processor_args.do_resise=false", "Did you mean 'do_resize'"),
        ("pipeline.random_weights=true", "does not apply"),
        (f"models.vlm.path={BUNDLED.parent / 'language_model'}", "needs a processor"),
        ("backend.cuda_graphs=true", "need fixed shapes"),
    ],
    ids=["option", "random", "text model", "graphs"],
)
def test_a_setting_that_cannot_work_is_refused(setting, words, job):
    with pytest.raises(InputError, match=words):
        task_of(*job, setting)


def test_plan_follows_a_model_that_looks_at_its_pixels(smol, capsys):
    """Idefics3 drops the tiles that are all zeros, and counts the rest."""
    peaks = []
    for rows in (4, 8):
        settings = "+experiment=vlm_chat", "pipeline=chat", f"models.vlm.path={smol}", f"train.batch_size={rows}"
        command("plan", *settings, "--json")
        peaks.append(json.loads(capsys.readouterr().out)["device"]["activations"])
    assert peaks[1] == pytest.approx(2 * peaks[0], rel=0.1)
