"""`grpo`, against plain PyTorch."""

import functools
import json
from types import SimpleNamespace

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from tests.planning.test_planning import planned
from tests.support import papers, rewards
from tests.support.compare import assert_metrics
from tests.support.experiments import BUNDLED
from tests.support.marks import wide
from tests.support.on_host import PlainModels
from tests.support.ranks import config_of, train
from trainer.errors import InputError
from trainer.families.base import open_pipeline
from trainer.families.language_model import TokenSampler
from trainer.planning.ledger import DryRun, Ledger
from trainer.seeding import Draws
from trainer.training.assembly import set_up_task

ROWS = [
    {"prompt": "a red circle", "length": 3},
    {"prompt": [{"role": "system", "content": "be brief"}, {"role": "user", "content": "a cross"}], "length": 9},
    {"prompt": "name the colour of a blue square", "length": 5, "unread": True},
    {"prompt": "green", "length": 0},
    {"prompt": "what is this ?", "length": 7},
]
HELD_OUT = [{"prompt": "a black ring", "length": 4}, {"prompt": "red", "length": 2}, {"prompt": "is it ?", "length": 6}]
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }} . {% endfor %}answer:"
SIZES = {
    "vocab_size": 556,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.3,
}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SIZES, intermediate_size=16, tie_word_embeddings=True),
    # Its positions are absolute, so padding on the left would shift them.
    "gpt2": lambda: transformers.GPT2Config(**SIZES, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("grpo"), AutoTokenizer.from_pretrained(BUNDLED / "language_model")
    torch.manual_seed(0)
    judge = AutoModelForSequenceClassification.from_config(transformers.BertConfig(**SIZES, intermediate_size=16))
    judge.save_pretrained(folder / "judge")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *"abcdefgh", *(f"##{letter}" for letter in "abcdefghilnorstu")]
    transformers.BertTokenizer({word: at for at, word in enumerate(words)}).save_pretrained(folder / "judge")
    tokenizer.chat_template = TEMPLATE
    for name, config in CONFIGS.items():
        model = AutoModelForCausalLM.from_config(config())
        model.generation_config.eos_token_id = rewards.END_IDS
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    write_rows(folder / "rows.jsonl", ROWS)
    write_rows(folder / "held_out.jsonl", HELD_OUT)
    return folder


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


@pytest.fixture
def job(files, settings):
    return [
        *("+experiment=grpo", "pipeline=lm", f"models.language_model.path={files / 'llama'}"),
        *(each for each in settings if each.startswith(("backend", "train.max", "optimizer", "schedule", "output"))),
        *(f"data.path={files / 'rows.jsonl'}", "data.workers=0", f"models.language_model.lr={papers.RATE}"),
        *(f"train.steps={rewards.STEPS}", f"train.batch_size={rewards.BATCH}", f"task.group_size={rewards.GROUP}"),
        *(f"task.max_new_tokens={rewards.NEW_TOKENS}", f"task.temperature={rewards.TEMPERATURE}"),
        *(f"task.kl_weight={rewards.KL_WEIGHT}", f"+models.judge.path={files / 'judge'}"),
        *("task.rewards=[tests.support.rewards.closeness,judge]", "task.reward_weights=[1,2]"),
    ]


@pytest.fixture(scope="module")
def by_the_paper(files):
    """The metrics, the model, and its reward on `HELD_OUT` as validation draws them."""

    @functools.cache
    def fit(kind, lora):
        model, tokenizer = (each.from_pretrained(files / kind) for each in (AutoModelForCausalLM, AutoTokenizer))
        judge = [each.from_pretrained(files / "judge") for each in (AutoModelForSequenceClassification, AutoTokenizer)]
        rows = rewards.grpo(model, tokenizer, judge, ROWS, lora=lora)
        seeds = [rewards.rollout_seed(index, "validation") for index in range(len(HELD_OUT))]
        held_out = [rewards.rollout(model, tokenizer, judge, *each)[2] for each in zip(HELD_OUT, seeds, strict=True)]
        return rows, model, sum(held_out) / len(held_out)

    return fit


def assert_matches(run, rows, model, _):
    assert_metrics(run, rows)
    scope = {}
    exec("\n".join(line.strip() for line in run.output.split("Load the model with:")[1].splitlines()), scope)
    found = {
        name.removeprefix("base_model.model."): each for name, each in scope["language_model"].state_dict().items()
    }
    torch.testing.assert_close(found, model.state_dict(), atol=2e-5, rtol=0)
    assert scope["tokenizer"].chat_template == TEMPLATE


LORA = "models.language_model.mode=lora", "models.language_model.lora={rank: 2, targets: [q_proj, v_proj]}"


@pytest.mark.parametrize(
    ("kind", "lora", "layout"),
    [
        ("gpt2", False, "fsdp.strategy=full"),
        ("llama", True, "fsdp.activation_checkpointing=true"),
        wide("llama", False, "fsdp.strategy=grad_op"),
        wide("llama", False, "fsdp.strategy=replicate data.workers=1"),
        wide("llama", False, "fsdp.offload=true fsdp.prefetch=1"),
        wide("llama", False, "fsdp.engine=fsdp1"),
    ],
)
def test_it_follows_its_paper_on_any_layout_and_pays_for_each_rollout_once(
    kind, lora, layout, job, files, by_the_paper, tmp_path
):
    """Groups span ranks and micro-steps. An epoch ends with one group, which leaves a rank without a row."""
    job, wanted = [*job, f"models.language_model.path={files / kind}", *LORA * lora], by_the_paper(kind, lora)
    calls = {name: tmp_path / f"{name}.jsonl" for name in ("alone", "sharded")}
    alone = train(*job, f"output_dir={tmp_path / 'alone'}", ranks=1, environment={rewards.CALLS: str(calls["alone"])})
    assert_matches(alone, *wanted)
    assert 1 < alone.metrics[0]["metric/tokens"] < rewards.NEW_TOKENS

    sharded, environment = [*job, "fsdp.small_params=0", *layout.split()], {rewards.CALLS: str(calls["sharded"])}
    train(*sharded, "train.micro_batch_size=2", "train.stop_at=2", environment=environment)
    held_out = f"validation.path={files / 'held_out.jsonl'}"
    run = train(*sharded, "train.micro_batch_size=1", held_out, environment=environment)
    assert_matches(run, *wanted)
    assert run.metrics[-1]["validation/reward"] == pytest.approx(wanted[2], rel=1e-4)

    once, again = (file.read_text().splitlines() for file in calls.values())
    assert len(once) == 6 + 6 + 3 + 6
    assert sorted(again[: len(once)]) == sorted(once)
    assert len(again) == len(once) + len(HELD_OUT)


def test_tokens_are_drawn_with_their_probabilities():
    probabilities = torch.tensor([0.3, 0.0, 0.05, 0.15, 0.1, 0.02, 0.38])  # the last block has one token
    logits = 2 * probabilities.log().expand(20_000, -1) + 5
    drawn = TokenSampler(range(len(logits)), temperature=2)(None, logits).argmax(1)
    torch.testing.assert_close(drawn.bincount() / len(drawn), probabilities, atol=0.012, rtol=0)


def test_a_decoder_judges_each_conversation_of_a_padded_batch_through_its_template(job, files, tmp_path):
    config = transformers.LlamaConfig(**SIZES, intermediate_size=16, num_labels=1, pad_token_id=7)
    judge = AutoModelForSequenceClassification.from_config(config)
    tokenizer = AutoTokenizer.from_pretrained(files / "llama", padding_side="left")
    judge.save_pretrained(tmp_path / "judge")
    tokenizer.save_pretrained(tmp_path / "judge")
    config = config_of(*job, f"models.judge.path={tmp_path / 'judge'}")
    reward = set_up_task(config, open_pipeline(config)).open_reward("judge")
    prompts, completions = [row["prompt"] for row in ROWS[:2]], ["red", "a green cross is green"]
    found = reward(PlainModels(SimpleNamespace(components={}), judge=judge), completions=completions, prompts=prompts)
    texts = ["user: a red circle . assistant: red", "system: be brief . user: a cross . assistant: " + completions[1]]
    rows = [tokenizer(f"{text} . answer:", add_special_tokens=False, return_tensors="pt") for text in texts]
    torch.testing.assert_close(found, torch.cat([judge(**row).logits[0] for row in rows]))


def test_plan_and_auto_call_no_reward_function(job, by_the_paper, capsys, monkeypatch, tmp_path):
    wanted = by_the_paper("llama", False)
    monkeypatch.setenv(rewards.CALLS, str(calls := tmp_path / "calls.jsonl"))
    short, long = (planned(capsys, *job, "devices=2", f"task.max_new_tokens={tokens}") for tokens in (6, 200))
    assert long["device"]["activations"] > 5 * short["device"]["activations"]
    assert "reference" not in planned(capsys, *job, "devices=2", "task.kl_weight=0")["models"]
    run = train(*job, "train.micro_batch_size=auto", "fsdp.strategy=auto")
    assert "Chose train.micro_batch_size=3" in run.output
    assert_matches(run, *wanted)
    assert len(calls.read_text().splitlines()) == 21


def test_a_plan_that_computes_the_batch_still_gives_no_memory_to_weights():
    dry_run = DryRun(computes_batch=True)
    with Ledger(dry_run):
        weight = torch.empty_like(torch.empty(1000, 1000, device="meta"), device="cpu")
        mask = torch.ones(1000).expand(1000, -1).cumsum(1)
    assert [dry_run.has_values(each.untyped_storage()) for each in (weight, mask)] == [False, True]


@pytest.mark.parametrize(
    ("kind", "status", "message"),
    [("nan", 1, "is not finite"), wide("one", 2, "must give one number"), wide("none", 2, "must give one number")],
)
def test_a_bad_reward_ends_all_ranks_with_its_name(kind, status, message, job, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "kind": kind}])
    broken = "task.rewards=[tests.support.rewards.broken,judge]"
    assert f"broken {message}" in train(*job, f"data.path={rows}", broken, status=status).output


@pytest.mark.parametrize(
    ("setting", "rows", "message"),
    [
        ("train.batch_size=7", ROWS, "must be a multiple of task.group_size=3"),
        ("task.group_size=1", ROWS, "at least 2"),
        ("task.rewards=[]", ROWS, "Set task.rewards"),
        ("task.reward_weights=[1]", ROWS, "has 1 value.s., for 2 task.rewards"),
        ("task.rewards=[judge,judge]", ROWS, "end in the same name"),
        ("task.rewards=[judeg,judge]", ROWS, "Did you mean .?judge"),
        ("task.rewards=[reference,judge]", ROWS, "not a sequence classifier"),
        ("task.rewards=[language_model,judge]", ROWS, "must be frozen"),
        ("task.rewards=[tests.support.rewards.redness,judge]", ROWS, "needs an argument called completions"),
        ("task.max_new_tokens=2048", ROWS, "line 1: .* more than the model's context of 2048"),
        ("backend.cuda_graphs=true", ROWS, "cannot use backend=xla or backend.cuda_graphs"),
        ("seed=0", [{"prompt": "a", "lenght": 1}], "takes 'length', which is no column"),
        ("seed=0", [ROWS[0], {"question": "a"}], "line 2: a row needs a prompt.*It has question"),
        ("seed=0", [{"prompt": 7}], "must be text, or a list of messages"),
        ("seed=0", [{"prompt": [{"role": "assistant", "content": "a"}]}], "ends in an answer"),
    ],
)
def test_what_cannot_work_is_refused_early(setting, rows, message, job, tmp_path):
    with pytest.raises(InputError, match=message):
        config = config_of(*job, f"data.path={write_rows(tmp_path / 'rows.jsonl', rows)}", setting)
        task = set_up_task(config, open_pipeline(config))
        task.check_rewards(task.dataset())


def test_a_text_file_has_a_prompt_on_each_line(job, files, tmp_path):
    (file := tmp_path / "prompts.txt").write_text("a red circle\n\na cross\n")
    config = config_of(*job, f"data.path={file}", "task.rewards=[judge]", "task.reward_weights=null", "task.chat=false")
    task = set_up_task(config, open_pipeline(config))
    assert list(map(task.dataset().example, range(2))) == [{"prompt": "a red circle"}, {"prompt": "a cross"}]
    as_it_is = AutoTokenizer.from_pretrained(files / "llama")("a cross").input_ids
    assert task.prepare({"prompt": "a cross"}, Draws(0))["ids"].tolist() == as_it_is
