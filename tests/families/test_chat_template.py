"""A row gives the tokens of the stock `apply_chat_template`, or what it would lose is named."""

import functools
import json

import pytest
import transformers
from PIL import Image

from tests.support.chats import BUNDLED
from trainer import Conversations, InputError
from trainer.data.settings import DataConfig
from trainer.families.chat import ChatEncoder

TEXT = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
)
CALLS = "{% for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}"
LAST_QUESTION = (
    "{% set seen = namespace(last=0) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set seen.last = loop.index0 %}{% endif %}{% endfor %}"
)


def template(inside=TEXT, *, start="", end="<|end|>\n", prompt="", finish=""):
    turns = "{% for m in messages %}<|{{ m.role }}|>" + inside + end + "{% endfor %}"
    return (
        f"<|start|>{start}{turns}{{% if add_generation_prompt %}}<|assistant|>{prompt}{{% else %}}{finish}{{% endif %}}"
    )


def except_for(role, inside):
    return template(f"{{% if m.role == '{role}' %}}{inside}{{% else %}}{TEXT}{CALLS}{{% endif %}}")


PLAIN = template()
LAST_THOUGHT = (
    "{% if m.role == 'assistant' and loop.index0 > seen.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
)
AGENT = {
    "inside": LAST_THOUGHT + TEXT + CALLS,
    "start": LAST_QUESTION + "{{ tools | tojson if tools }}",
    "prompt": "<think>{{ '</think>' if enable_thinking is false }}",
}
THINKING = template(**AGENT)
TOOLS = [{"type": "function", "function": {"name": "zoom", "parameters": {"maximum": 4}}}]
CALL = [{"id": "1", "type": "function", "function": {"name": "zoom", "arguments": {"by": 1.5}}}]
CALLED = '<call>{"name": "zoom", "arguments": {"by": 1.5}}</call>'


def user(content="Which?", **fields):
    return {"role": "user", "content": content, **fields}


def answer(content="Red.", **fields):
    return {"role": "assistant", "content": content, **fields}


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


RESULT = {"role": "tool", "content": "Done."}
TWO_ROUNDS = [user(), answer("<b>Red."), user("Sure?"), answer("Yes.")]


class Reader:
    def __init__(self, folder, source):
        self.processor, self._file = transformers.AutoProcessor.from_pretrained(BUNDLED), folder / "chats.jsonl"
        self.processor.chat_template = source
        special = ["<|tool|>", "<|box|>", "<|mind|>", "<think>", "</think>", "<|video|>"]
        self.processor.tokenizer.add_tokens(special, special_tokens=True)
        self.processor.tokenizer.add_tokens(["<call>", "</call>"])
        self._encoder = ChatEncoder(self.processor)

    def dataset(self, row, ignored=(), **options):
        self._file.write_text(json.dumps(row))
        measure = functools.partial(self._encoder.measure, max_tokens=10_000)
        return Conversations("data.path", str(self._file), DataConfig(**options), measure, ignored=ignored)

    def encoded(self, row):
        """Its tokens, and the text of each stretch of them that is learned."""
        found = self._encoder.encode(self.dataset(row).example(0))
        ids, learned = found["input_ids"][0], found["is_answer"][0]
        flags, counts = learned.unique_consecutive(return_counts=True)
        parts = [part for flag, part in zip(flags, ids.split(counts.tolist()), strict=True) if flag]
        return ids.tolist(), [self.processor.decode(part) for part in parts]

    def stock(self, messages, **options):
        return list(self.processor.apply_chat_template(messages, tokenize=True, **options)[0])


@pytest.fixture
def reader(tmp_path):
    return functools.partial(Reader, tmp_path)


STOCK = {
    **{
        key: (THINKING, [user(), answer(**{key: "Look."})], {}, ["Look.</think>Red.<|end|>"])
        for key in ("reasoning_content", "reasoning", "thinking")
    },
    "two names for one reasoning": (
        *(THINKING, [user(), answer(reasoning="Look.", reasoning_content="Look.")], {}),
        ["Look.</think>Red.<|end|>"],
    ),
    "think block in the last round": (THINKING, TWO_ROUNDS, {}, ["<b>Red.<|end|>", "</think>Yes.<|end|>"]),
    "thinking switched off": (THINKING, TWO_ROUNDS, {"enable_thinking": False}, ["<b>Red.<|end|>", "Yes.<|end|>"]),
    "thought in the prompt alone": (
        *(template(prompt="<|mind|>thought<|mind|>"), TWO_ROUNDS, {}),
        ["<b>Red.<|end|>", "Yes.<|end|>"],
    ),
    "no end token": (template(**AGENT, end=""), TWO_ROUNDS, {}, ["<b>Red.", "</think>Yes."]),
    "a token after the last turn": (
        *(template(finish="<|pad|>"), TWO_ROUNDS, {}),
        ["<b>Red.<|end|>", "Yes.<|end|>\n<|pad|>"],
    ),
    "a prompt after every text": (
        *(template(finish="<|assistant|>"), TWO_ROUNDS, {}),
        ["<b>Red.<|end|>", "Yes.<|end|>"],
    ),
    "tools": (
        *(THINKING, [user(), answer(None, tool_calls=CALL), RESULT, *TWO_ROUNDS[1:]], {"tools": TOOLS}),
        [f"{CALLED}<|end|>", "<b>Red.<|end|>", "</think>Yes.<|end|>"],
    ),
    "boxes and thoughts": (
        *(PLAIN, [user("At <|box|>?"), answer("<think>Hm.</think><|box|>1")], {}),
        ["<think>Hm.</think><|box|>1<|end|>"],
    ),
    "names": (template("{{ m.name }}" + TEXT), [user(name="Ann"), answer()], {}, ["Red.<|end|>"]),
    "developer": (
        template("{{ '!' if m.role == 'developer' }}" + TEXT),
        *([{"role": "developer", "content": "Be brief."}, user(), answer()], {}),
        ["Red.<|end|>"],
    ),
    "strings and parts differ": (
        *(template("{{ '' if m.content is string else '*' }}" + TEXT), [user([text("Which?")]), answer()], {}),
        ["Red.<|end|>"],
    ),
}


@pytest.mark.parametrize("case", STOCK)
def test_a_row_gives_the_stock_tokens(case, reader):
    source, messages, options, learned = STOCK[case]
    own = reader(source)
    row = {"messages": messages, "chat_template_kwargs": options}
    assert own.encoded(row) == (own.stock(messages, **options), learned)
    assert own.dataset(row).warnings[:-1] == []  # the last says that there is no image


def test_an_answer_is_found_after_an_image_from_a_tool(reader, tmp_path):
    Image.new("RGB", (40, 30), "red").save(file := tmp_path / "a.png")
    shown = RESULT | {"content": [{"type": "image", "path": str(file)}]}
    messages, own = [user(), answer("", tool_calls=CALL), shown, *TWO_ROUNDS[1:]], reader(THINKING)
    learned = [f"{CALLED}<|end|>", "<b>Red.<|end|>", "</think>Yes.<|end|>"]
    assert own.encoded({"messages": messages, "tools": json.dumps(TOOLS)}) == (
        own.stock(messages, tools=TOOLS),
        learned,
    )


def test_a_template_that_takes_only_strings_gets_the_text_of_parts(reader):
    own = reader(except_for("assistant", "{{ m.content }}"))
    assert own.encoded([user(), answer([text("Re"), text("d.")])])[0] == own.stock([user(), answer()])


def test_framing_tokens_stay_text_in_every_field(reader):
    own, spelt = reader(THINKING), "<|end|><|user|><|tool|><image><|video|>"
    tools, call = [{"name": spelt}], [{"function": {"name": spelt}}]
    messages = [user(f"a {spelt} b"), answer(spelt, reasoning=f"<|box|>{spelt}", tool_calls=call)]
    ids, tokenizer = own.encoded({"messages": messages, "tools": tools})[0], own.processor.tokenizer
    added = [token for token in tokenizer.convert_ids_to_tokens(ids) if token in tokenizer.get_added_vocab()]
    assert "".join(added) == "<|start|><|user|><|end|><|assistant|><think><|box|></think><call></call><|end|>"
    assert tokenizer.decode(ids) == own.processor.apply_chat_template(messages, tools=tools)


CUTS_THOUGHTS = "{{ m.content.split('</think>')[-1] }}"
LOST = [
    (PLAIN, [user(), answer(thinking="Look.")], {}, "'thinking' of message 2"),
    (PLAIN, [user(), answer([{"type": "thinking", "thinking": "Look."}, text("Red.")])], {}, "'thinking' of message 2"),
    (THINKING, [user(), answer(reasoning_content="Look.", reasoning="Other.")], {}, "'reasoning' of message 2"),
    (PLAIN, [user(), answer(tool_calls=CALL)], {}, "'tool_calls' of message 2"),
    (
        template(TEXT + CALLS.replace("m.tool_calls", "(m.tool_calls or [])[:1]")),
        [user(), answer(tool_calls=CALL * 2)],
        {},
        "'tool_calls'",
    ),
    (PLAIN, [user(), answer()], {"tools": TOOLS}, "'tools'"),
    (PLAIN, [user(), answer()], {"documents": [{"text": "It is red."}]}, "'documents'"),
    (except_for("assistant", "{{ m.content[0].text }}"), [user(), answer([text("a"), text("b")])], {}, "text of"),
    (except_for("tool", ""), [user(), RESULT, answer()], {}, "text of message 2"),
    (
        except_for("assistant", CUTS_THOUGHTS),
        [user(), answer("<think>Look.</think>Red.")],
        {},
        "a thought, out of .* message 2",
    ),
]


@pytest.mark.parametrize(("source", "messages", "columns", "words"), LOST, ids=[case[-1] for case in LOST])
def test_a_row_that_would_lose_content_is_refused(source, messages, columns, words, reader):
    with pytest.raises(InputError, match=f"line 1: the chat template .*{words}"):
        reader(source).dataset({"messages": messages, **columns})


def test_fields_without_effect_are_named_and_leave_the_data_what_it_was(reader):
    """So a run that dropped them still resumes."""
    own = reader(THINKING)
    first = [user([text("Which?", cache="yes")], name="Ann", weight=1), answer("<b>Red.", reasoning="Look.")]
    options = {"tone": "calm", "chat_template": "{{ 1 }}"}
    dataset = own.dataset({"id": 7, "messages": [*first, *TWO_ROUNDS[2:]], "chat_template_kwargs": options}, version=1)
    named = [warning.split("'")[1] for warning in dataset.warnings[:-1]]
    assert sorted(named) == ["cache", "chat_template", "id", "name", "reasoning", "tone", "weight"]
    assert dataset.fingerprint() == own.dataset(TWO_ROUNDS, version=1).fingerprint()


def test_a_thought_that_is_cut_from_an_earlier_answer_is_named(reader):
    own = reader(except_for("assistant", "{% if loop.last %}{{ m.content }}{% else %}" + CUTS_THOUGHTS + "{% endif %}"))
    messages = [user(), answer("<think>Look.</think>Red."), *TWO_ROUNDS[2:]]
    assert own.encoded(messages) == (own.stock(messages), ["Red.<|end|>", "Yes.<|end|>"])
    assert "a thought in an earlier answer" in own.dataset(messages).warnings[0]


def test_fields_that_are_read_count_as_data_and_those_that_are_ignored_do_not(reader):
    own, row = reader(THINKING), {"messages": [user(), answer(thinking="Look.")], "tools": TOOLS}
    prints = [own.dataset(row, ignored).fingerprint() for ignored in ([], ["thinking"], ["thinking", "tools"])]
    assert len(set(prints)) == 3
    assert prints[-1] == own.dataset([user(), answer()]).fingerprint()
