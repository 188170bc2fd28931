"""A processor's own chat template: what it makes of a conversation, where the answers are, and what it drops."""

import contextlib
import inspect
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from transformers import ProcessorMixin

from trainer.data.conversations import Conversation, Field
from trainer.data.records import BadRow
from trainer.data.sources.messages import CONTENT_FIELDS, REASONING_FIELDS, Message
from trainer.models import internals

Span = tuple[int, int]
_OF_THOUGHTS = re.compile("think|thought|reason", re.IGNORECASE)
_PIECES = re.compile(r"<[^<>\s]*>|\w+|\W")
_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "look", "arguments": {"at": "it"}}}
_IGNORE = "To train without it, add it to task.ignore_fields"


def _said(role: str, text: str, **fields: Any) -> Message:
    return {"role": role, "content": [{"type": "text", "text": text}], **fields}


def any_of(tokens: set[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


_QUESTION, _ANSWER, _SYSTEM = _said("user", "Question"), _said("assistant", "Answer"), _said("system", "Rule")
_CALLING = [_QUESTION, {"role": "assistant", "content": [], "tool_calls": [_CALL]}]
_RESULT = _said("tool", "Result", name="look", tool_call_id=_CALL["id"])


class ChatTemplate:
    def __init__(self, processor: Any) -> None:
        self._processor, source = processor, processor.chat_template
        source = source.get("default", "") if isinstance(source, dict) else source
        self._knows_developer = "developer" in source
        own_arguments = {*inspect.signature(ProcessorMixin.apply_chat_template).parameters, "messages"}
        self._variables = internals.template_variables(source) - own_arguments | {"tools", "documents"}
        self._only_form: dict[str, type] = {}
        """Of the roles whose content it takes only as a `str`, or only as a `list` of parts."""
        for messages in ([_QUESTION], [_QUESTION, _ANSWER], [*_CALLING, _RESULT]):
            self._find_form(messages, len(messages) - 1)
        self._find_form([_SYSTEM, _QUESTION], 0)
        self._find_tokens()
        self._trailer = self._unasked_prompt()

    def _try(self, *messages: Message, prompt: bool = False) -> str:
        with contextlib.suppress(BadRow):
            return self.render(Conversation("", list(messages), ()), prompt=prompt)
        return ""

    def _find_form(self, messages: list[Message], at: int) -> None:
        role, text = messages[at]["role"], messages[at]["content"][0]["text"]
        forms: list[type] = []
        for form in (str, list):
            self._only_form[role] = form
            rendered = self._try(*messages)
            is_printed_list = re.search(rf"""text['"]: ['"]{text}""", rendered)
            if text in rendered and not is_printed_list:
                forms.append(form)
        del self._only_form[role]
        if len(forms) == 1:
            self._only_form[role] = forms[0]

    def _find_tokens(self) -> None:
        """Thoughts come and go as a conversation grows. The other tokens of a finished round stay."""
        added = self._processor.tokenizer.added_tokens_decoder.values()
        lasting = any_of({t.content for t in added if t.content.strip() and not _OF_THOUGHTS.search(t.content)})

        def tokens_of(*messages: Message) -> set[str]:
            return set(lasting.findall(self._try(*messages)))

        def tokens_before_prompt(*messages: Message) -> set[str]:
            return tokens_of(*messages) & set(lasting.findall(self._try(*messages, prompt=True)))

        of_turns = tokens_of(_SYSTEM, _QUESTION) | tokens_of(_QUESTION, _ANSWER, _QUESTION)
        of_results = tokens_of(*_CALLING, _RESULT) - tokens_of(*_CALLING) - tokens_of(_QUESTION, _ANSWER)
        self.turn_tokens = of_turns | of_results
        rounds = [_SYSTEM, _QUESTION], [_QUESTION, _ANSWER, _QUESTION], [*_CALLING, _RESULT, _ANSWER, _QUESTION]
        self._anchors = any_of({token for messages in rounds for token in tokens_before_prompt(*messages)})
        self._special = any_of({token.content for token in added if token.special})

    def _unasked_prompt(self) -> str:
        """Some templates end every text with the prompt for another answer."""
        between, _, after = self._try(_QUESTION, _ANSWER).partition("Question")[2].partition("Answer")
        end_of_turn = self._anchors.match(between)
        return between[end_of_turn.end() :] if end_of_turn and between == after else ""

    # Rendering

    def render(self, chat: Conversation, count: int | None = None, *, prompt: bool = False) -> str:
        """Of the first `count` messages."""
        messages = [self._as_written(chat, at) for at in range(len(chat.messages))[:count]]
        options = {key: value for key, value in chat.options.items() if key in self._variables}
        try:
            return self._processor.apply_chat_template(messages, add_generation_prompt=prompt, **options)
        except Exception as error:  # a template is a program
            raise BadRow(f"the chat template refuses it: {error}") from None

    def _as_written(self, chat: Conversation, at: int) -> Message:
        """In the row's own form, unless the template takes only the other."""
        message = dict(chat.messages[at])
        parts = message["content"]
        form = self._only_form.get(message["role"], str if at in chat.plain else list)
        if form is str and all(part["type"] == "text" for part in parts):
            message["content"] = "".join(part["text"] for part in parts)
        if at in chat.developer and self._knows_developer:
            message["role"] = "developer"
        return message

    def with_answers(self, chat: Conversation) -> tuple[str, list[Span]]:
        """An answer is what follows the template's prompt for it, up to and with the token that ends the turn."""
        text, spans = self.render(chat, prompt=not chat.answers), []
        for at in chat.answers:
            through = text if at + 1 == len(chat.messages) else self.render(chat, at + 1)
            start = self._start(self.render(chat, at, prompt=True), text)
            end = self._end(through.removesuffix(self._trailer).rstrip(), text)
            if start is None or end is None or start >= end:
                raise BadRow(f"the chat template rewrites earlier turns, so message {at + 1} cannot be found in it")
            spans.append((start, end))
        return text, spans

    def _align(self, beginning: str, text: str) -> tuple[str, int] | None:
        """What follows the last lasting token of `beginning`, and the place after that token in the whole `text`."""
        own, whole = list(self._anchors.finditer(beginning)), list(self._anchors.finditer(text))
        if [match[0] for match in own] != [match[0] for match in whole[: len(own)]]:
            return None
        return (beginning[own[-1].end() :], whole[len(own) - 1].end()) if own else (beginning, 0)

    def _start(self, prompt: str, text: str) -> int | None:
        if text.startswith(prompt):
            return len(prompt)
        if not (aligned := self._align(prompt, text)):
            return None
        rest, start = aligned
        for wanted, found in zip(_PIECES.findall(rest), _PIECES.finditer(text, start), strict=False):
            if wanted != found[0]:
                break
            start = found.end()
        return start

    def _end(self, through: str, text: str) -> int | None:
        if text.startswith(through):
            return len(through)
        if not (aligned := self._align(through, text)):
            return None
        rest, end = aligned
        if not self._special.sub("", rest).strip():
            return end
        # The turn has no end token, or another one once it is not the last.
        if not (following := self._anchors.search(text, end)):
            return None
        is_closed = any(match.end() == len(rest) for match in self._special.finditer(rest))
        return following.end() if is_closed else len(text[: following.start()].rstrip())

    def ends_answers(self) -> bool:
        """Whether it closes an answer with a special token, at which generation can stop."""
        text, [(start, end)] = self.with_answers(Conversation("", [_QUESTION, _ANSWER], (1,)))
        return bool(self._special.search(text[start:end].rpartition("Answer")[2]))

    # Checking

    def checked(self, chat: Conversation) -> str:
        """Its text. Raises `BadRow` if a part of the conversation is lost, and adds lesser fields to its `left_out`."""
        self._check_texts(chat)
        text, spans = self.with_answers(chat)
        for at, (start, end) in zip(chat.answers, spans, strict=True):
            self._check_answer(chat, at, text[start:end])
        for field, value in chat.extra_fields():
            name = str(field[-1])
            if _is_reasoning(field, value) or (field[0] == "options" and name in self._variables - CONTENT_FIELDS):
                continue
            is_content = bool(value) and name in CONTENT_FIELDS
            last_item = (*field, len(value) - 1) if is_content and isinstance(value, list) else field
            if self._changes(chat.without(last_item), text):
                continue
            if is_content:
                raise BadRow(f"the chat template leaves out {_named(field)}. {_IGNORE}")
            is_empty = value in ("", [], {})
            chat.left_out[field] = "" if is_empty else f"have '{name}', which the chat template does not read"
        return text

    def _changes(self, chat: Conversation, text: str) -> bool:
        with contextlib.suppress(BadRow):
            return self.render(chat) != text
        return True

    def _check_texts(self, chat: Conversation) -> None:
        """Each text gets a mark at its end, and the marks must come through."""
        marked, marks = chat, dict[Field, str]()
        numbers: dict[tuple[Any, str], int] = {}  # a template reads one copy of a reasoning that has several names
        for field, text in _texts(chat):
            home = field[1] if _is_reasoning(field, text) else field
            marks[field] = f"mark{numbers.setdefault((home, text), len(numbers))}kram"
            marked = marked.changed(field, text + marks[field])
        rendered = self.render(marked).lower()
        for field in (field for field, mark in marks.items() if mark not in rendered):
            at = int(field[1])
            if field[-1] == "text":
                raise BadRow(f"the chat template leaves out text of message {at + 1}, or rewrites it")
            if marks[field] not in self.render(marked, at + 1).lower():
                raise BadRow(f"the chat template leaves out {_named(field)}. {_IGNORE}")
            chat.left_out[field] = _only_in_last(f"'{field[-1]}'")

    def _check_answer(self, chat: Conversation, at: int, learned: str) -> None:
        """A template may cut a thought out of the answer's own text."""
        text, learned = chat.text(at), learned.lower()
        if all(word in learned for word in re.findall(r"\w+", re.sub(r"<[^<>\s]*>", " ", text.lower()))):
            return
        if at + 1 == len(chat.messages):
            raise BadRow(f"the chat template cuts a part, such as a thought, out of the answer in message {at + 1}")
        self.checked(replace(chat, messages=chat.messages[: at + 1], answers=(at,), left_out={}))
        chat.left_out["thought", at] = _only_in_last("a thought")


def _is_reasoning(field: Field, value: Any) -> bool:
    return field[0] == "messages" and field[-1] in REASONING_FIELDS and isinstance(value, str) and bool(value.strip())


def _texts(chat: Conversation) -> Iterator[tuple[Field, str]]:
    yield from ((field, value) for field, value in chat.extra_fields() if _is_reasoning(field, value))
    for at, message in enumerate(chat.messages):
        for index, part in enumerate(message["content"]):
            if part.get("text", "").strip():
                yield ("messages", at, "content", index, "text"), part["text"]


def _named(field: Field) -> str:
    return f"'{field[-1]}'" + (f" of message {int(field[1]) + 1}" if field[0] == "messages" else "")


def _only_in_last(what: str) -> str:
    return f"have {what} in an earlier answer, where the chat template drops it. To learn it, add a row that ends there"
