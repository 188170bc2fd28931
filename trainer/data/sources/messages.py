"""One row of chat data, in the forms that people save it in, as the messages that a chat template takes."""

import contextlib
import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from trainer.data.records import BadRow

Message = dict[str, Any]
IMAGE_COLUMNS = ("images", "image", "image_paths", "image_path", "image_url", "image_file", "file_names", "file_name")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
CONTENT_FIELDS = frozenset(
    [*REASONING_FIELDS, "tools", "functions", "documents", "tool_calls", "function_call", "tool_responses"]
)
"""Without one of these it is another conversation, so the chat template must read it."""
_OPTION_COLUMNS = ("tools", "functions", "documents", "enable_thinking", "reasoning_effort")
_SPEAKERS = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model"),
    "tool": ("tool", "observation", "ipython"),
}
_ROLES = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers}
_SWITCHES = ("weight", "loss", "loss_mask", "step_loss_mask", "train", "training")
_ON, _OFF = {"1", "1.0", "True"}, {"0", "0.0", "False"}
_IMAGE_KEYS = ("image", "path", "url", "image_url")
_MARKER = "<image>"
_OTHER_MEDIA = ("video", "videos", "audio", "audios")


class _Number(str):
    """As it was written. The answer 1.50 is not 1.5, but a tool's argument is a number."""

    __slots__ = ()


JSON = json.JSONDecoder(parse_int=_Number, parse_float=_Number, parse_constant=lambda _: None, strict=False)


@dataclass
class ParsedRow:
    """The first five are as in `Conversation`."""

    messages: list[Message]
    answers: tuple[int, ...]
    options: dict[str, Any]
    plain: tuple[int, ...]
    developer: tuple[int, ...]
    images: list[Any]
    """What the row has for each image, in their order."""
    unread: list[str]
    """The columns that have no meaning here."""


def parse_row(row: Any, ignored: Collection[str] = ()) -> ParsedRow:
    """Each step takes the keys that it reads out of a copy of the row, so that those that are left can be named."""
    row = {"messages": row} if isinstance(row, list) else row
    if not isinstance(row, dict):
        raise BadRow("a row must be an object with 'messages'")
    row = _fields(row, ignored)
    listed = _take(row, *IMAGE_COLUMNS) or []
    listed = listed if isinstance(listed, list) else [listed]
    has_markers = bool(listed or row.get("conversations"))
    turns, first_learned = _turns(row)
    messages = [_message(turn, number, ignored, has_markers=has_markers) for number, turn in enumerate(turns, 1)]
    if row.get("system") and messages and messages[0]["role"] != "system":  # ShareGPT's column
        system = {"role": "system", "content": row.pop("system")}
        turns, first_learned = [system, *turns], first_learned + 1
        messages.insert(0, _message(system, 0, ignored, has_markers=False))
    learned = [at for at, message in enumerate(messages) if _is_learned(message, may_be=at >= first_learned)]
    questions = [at for at, each in enumerate(messages) if each["role"] == "user"]
    if not learned:
        raise BadRow("it has no answer from the assistant to learn")
    if not questions or learned[0] < questions[0]:
        raise BadRow("an answer comes before any message from the user")
    if listed and not _image_parts(messages):  # as TRL does
        messages[questions[0]]["content"][:0] = [{"type": "image"} for _ in listed]
    for number, message in enumerate(messages, 1):
        if _is_empty(message):
            raise BadRow(f"message {number} is empty")
    plain = tuple(at for at, turn in enumerate(turns) if not isinstance(turn.get("content") or turn.get("value"), list))
    developer = tuple(at for at, turn in enumerate(turns) if (turn.get("role") or turn.get("from")) == "developer")
    options, images = _options(row, ignored), _images(messages, listed)
    unread = [key for key, value in row.items() if value not in ("", [], {})]
    return ParsedRow(messages, tuple(learned), options, plain, developer, images, unread)


def check_prompt_row(row: Any) -> None:
    """Of a job that is given prompts, and no answers to learn."""
    if not isinstance(row, dict) or "prompt" not in row:
        found = f". It has {', '.join(row)}" if isinstance(row, dict) and row else ""
        raise BadRow(f'a row needs a prompt, as in {{"prompt": "What is 2 + 3?", "answer": 5}}{found}')
    prompt = row["prompt"]
    if isinstance(prompt, str) and prompt.strip():
        return
    turns = prompt if isinstance(prompt, list) and all(isinstance(turn, dict) for turn in prompt) else []
    if not turns or not all(isinstance(turn.get(key), str) for turn in turns for key in ("role", "content")):
        raise BadRow("the prompt must be text, or a list of messages that have a role and text as content")
    if turns[-1]["role"] == "assistant":
        raise BadRow("the prompt ends in an answer. Move that to another column, which rewards can read")


def _fields(entry: dict[str, Any], ignored: Collection[str]) -> dict[str, Any]:
    fields = {key: value for key, value in entry.items() if value is not None and key not in ignored}
    for key in filter(fields.get, _OTHER_MEDIA):
        raise BadRow(f"it has '{key}', and only text and images are read")
    return fields


def _take(entry: dict[str, Any], *keys: str) -> Any:
    """The value of the first of these keys that has one."""
    for key in keys:
        if entry.get(key):
            return entry.pop(key)
    return None


def _decoded(value: Any) -> Any:
    """Tables hold values of mixed types as JSON text."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return JSON.decode(value)
    return value


def _for_template(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _for_template(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_for_template, value))
    return json.loads(value) if isinstance(value, _Number) else _text(value) if isinstance(value, str) else value


def _text(text: str) -> str:
    if not text.isascii() and text != text.encode(errors="ignore").decode():
        raise BadRow("it holds half of a surrogate pair, which is not a character")
    return str(text)


def _options(row: dict[str, Any], ignored: Collection[str]) -> dict[str, Any]:
    if not row:
        return {}
    options = _decoded(_take(row, "chat_template_kwargs") or {})
    if not isinstance(options, dict):
        raise BadRow("'chat_template_kwargs' must be an object")
    options = _fields(options, ignored)
    for key in (key for key in _OPTION_COLUMNS if key in row and key not in options):
        value = _decoded(row.pop(key))
        if value not in ("", []):
            options[key] = value
    return _for_template(options)


def _turns(row: dict[str, Any]) -> tuple[list[Any], int]:
    """And the first one that may be learned: of a prompt and a completion, only the completion is."""
    columns = list(row)
    if isinstance(turns := _decoded(_take(row, "messages", "conversations")), list):
        return turns, 0
    if isinstance(pairs := row.get("texts"), list) and all(isinstance(pair, dict) for pair in pairs):  # The Cauldron
        del row["texts"]
        roles = "user", "assistant"
        row |= {key: value for pair in pairs for key, value in pair.items() if key not in roles and value}
        return [{"role": role, "content": pair.get(role)} for pair in pairs for role in roles], 0
    for asked, answered in (("prompt", "completion"), ("question", "answer")):
        if row.get(asked) and answered in row:
            prompt = _as_turns(row.pop(asked), "user")
            return prompt + _as_turns(row.pop(answered), "assistant"), len(prompt)
    raise BadRow(
        "it needs a list of messages under 'messages' or 'conversations', or 'prompt' and 'completion', "
        f"or 'question' and 'answer'. It has {', '.join(map(repr, columns[:8])) or 'nothing'}"
    )


def _as_turns(cell: Any, role: str) -> list[Any]:
    return cell if isinstance(cell, list) else [{"role": role, "content": str(cell)}]


def _is_learned(message: Message, *, may_be: bool) -> bool:
    """Takes out the keys that switch an answer off. One that asks for what is never learned stays, to be named."""
    may_be = may_be and message["role"] == "assistant"
    if len(message) == 2:  # a role and its content
        return may_be
    switches = {key: str(message[key]) for key in _SWITCHES if key in message}
    for key, value in switches.items():
        if may_be and value not in _ON | _OFF:
            raise BadRow(f"an answer has the '{key}' {value}, which is neither 0 nor 1")
        if may_be or value in _OFF:
            del message[key]
    return may_be and _OFF.isdisjoint(switches.values())


def _is_empty(message: Message) -> bool:
    for part in message["content"]:
        if part["type"] != "text" or part["text"].strip():
            return False
    return not (message["role"] == "tool" or any(map(message.get, CONTENT_FIELDS)))


def _image_parts(messages: list[Message]) -> list[dict[str, Any]]:
    return [part for message in messages for part in message["content"] if part["type"] == "image"]


def _images(messages: list[Message], listed: list[Any]) -> list[Any]:
    inline = [part.pop("image", None) for part in _image_parts(messages)]
    if (places := inline.count(None)) != len(listed):
        raise BadRow(f"it has {len(listed)} image(s), and its messages have {places} place(s) for one")
    remaining = iter(listed)
    return [next(remaining) if cell is None else cell for cell in inline]


def _message(turn: Any, number: int, ignored: Collection[str], *, has_markers: bool) -> Message:
    if not isinstance(turn, dict):
        raise BadRow(f"message {number} must be an object with 'role' and 'content'")
    speaker, content = turn.get("role") or turn.get("from"), turn.get("content") or turn.get("value")
    is_plain = len(turn) == 2 and isinstance(content, str) and isinstance(speaker, str) and speaker in _ROLES
    if is_plain and content and _MARKER not in content:  # most are, and this halves the time of a large file
        return {"role": _ROLES[str(speaker)], "content": [{"type": "text", "text": _text(content)}]}
    fields = _fields(turn, ignored)
    speaker, content = _take(fields, "role", "from"), _take(fields, "content", "value") or []
    if not (role := _ROLES.get(str(speaker).lower())):
        raise BadRow(f"message {number} has the role {speaker!r}, which is not system, user, assistant or tool")
    parts = [_part(part, number, ignored) for part in (content if isinstance(content, list) else [content])]
    parts = [part for part in parts if part["type"] not in ignored]
    if role == "user" and all(part["type"] == "text" for part in parts):
        # In a row with no images the marker may be a word, but not where LLaVA puts it: there the image is missing.
        texts = [part["text"] for part in parts]
        if has_markers or any(text.startswith(_MARKER) or text.endswith(f"\n{_MARKER}") for text in texts):
            parts = [piece for part in parts for piece in _split_at_markers(part)]
    if role == "assistant" and any(part["type"] == "image" for part in parts):
        raise BadRow(f"message {number} is an answer with an image in it")
    fields.pop("content", None)  # it is empty
    if "tool_calls" in fields:
        fields["tool_calls"] = _decoded(fields["tool_calls"])
    return {"role": role, "content": parts, **_for_template(fields)}


def _split_at_markers(part: dict[str, Any]) -> list[dict[str, Any]]:
    """The line break beside a marker belongs to it. The chat template decides what stands around an image."""
    pieces, parts = part["text"].split(_MARKER), []
    for at, piece in enumerate(pieces):
        piece = piece.removeprefix("\n") if at else piece
        piece = piece.removesuffix("\n") if at < len(pieces) - 1 else piece
        parts += [{"type": "image"}] * bool(at) + [part | {"text": piece}] * bool(piece)
    return parts


def _part(part: Any, number: int, ignored: Collection[str]) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": _text(part)}
    fields = _fields(part, ignored) if isinstance(part, dict) else {}
    kind = fields.pop("type", None)
    if kind in ("text", *REASONING_FIELDS) and isinstance(fields.get("text"), str):
        return {"type": kind, "text": _text(fields.pop("text")), **_for_template(fields)}
    if kind in REASONING_FIELDS and "text" not in fields:
        return {"type": kind, **_for_template(fields)}
    if kind in ("image", "image_url"):
        cell = _take(fields, *_IMAGE_KEYS) or ("base64" in fields and f"data:;base64,{fields.pop('base64')}") or None
        if isinstance(cell, dict) and "url" in cell:  # OpenAI's, with options beside the URL
            fields |= _fields(cell, ignored)
            cell = fields.pop("url", None)
        if fields.pop("text", None):
            raise BadRow(f"message {number} has an image with 'text', which needs a part of its own")
        return {"type": "image", **_for_template(fields), "image": cell}
    raise BadRow(f"message {number} has a part that is neither text nor an image: {str(part)[:60]}")
