"""One row of chat data, in the forms that people save it in, as the messages that a chat template takes."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

Message = dict[str, Any]
IMAGE_COLUMNS = ("images", "image", "image_paths", "image_path", "image_url", "image_file", "file_names", "file_name")
_SPEAKERS = {"system": ("system", "developer"), "user": ("user", "human"), "assistant": ("assistant", "gpt", "model")}
_ROLES = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers}
_MARKER = "<image>"
_NOT_READ = ("video", "videos", "audio", "audios", "tools", "tool_calls", "reasoning_content")


class BadRow(Exception):
    """What is wrong with a conversation. Whoever catches it names the row."""


def parse_row(row: Any) -> tuple[list[Message], tuple[int, ...], list[Any]]:
    """The messages, the indices of the answers to learn, and what the row has for each image, in their order."""
    row = {"messages": row} if isinstance(row, list) else row
    if not isinstance(row, dict):
        raise BadRow("a row must be an object with 'messages'")
    _refuse_unread(row)
    turns, first_learned = _turns(row)
    listed = listed_images(row)
    has_markers = bool(listed or row.get("conversations"))
    messages = [_message(turn, number, has_markers=has_markers) for number, turn in enumerate(turns, 1)]
    if row.get("system") and messages and messages[0]["role"] != "system":  # ShareGPT's column
        system = {"role": "system", "content": row["system"]}
        turns, first_learned = [system, *turns], first_learned + 1
        messages.insert(0, _message(system, 0, has_markers=False))
    answers = tuple(
        at for at in range(first_learned, len(turns)) if messages[at]["role"] == "assistant" and _is_learned(turns[at])
    )
    questions = [at for at, each in enumerate(messages) if each["role"] == "user"]
    if not answers:
        raise BadRow("it has no answer from the assistant to learn")
    if not questions or answers[0] < questions[0]:
        raise BadRow("an answer comes before any message from the user")
    if listed and not any(_image_parts(messages)):  # as TRL does
        messages[questions[0]]["content"][:0] = [{"type": "image"} for _ in listed]
    for number, message in enumerate(messages, 1):
        if not any(part["type"] == "image" or part["text"].strip() for part in message["content"]):
            raise BadRow(f"message {number} is empty")
    inline = [part.pop("image", None) for part in _image_parts(messages)]
    if (places := inline.count(None)) != len(listed):
        raise BadRow(f"it has {len(listed)} image(s), and its messages have {places} place(s) for one")
    remaining = iter(listed)
    return messages, answers, [next(remaining) if cell is None else cell for cell in inline]


def listed_images(row: dict[str, Any]) -> list[Any]:
    cells: Any = next((row[column] for column in IMAGE_COLUMNS if row.get(column)), [])
    return cells if isinstance(cells, list) else [cells]


def _refuse_unread(entry: dict[str, Any]) -> None:
    for key in filter(entry.get, _NOT_READ):
        raise BadRow(f"it has '{key}', and only text and images are read")


def _turns(row: dict[str, Any]) -> tuple[list[Any], int]:
    """And the first one that may be learned: of a prompt and a completion, only the completion is."""
    turns = row.get("messages") or row.get("conversations")
    if isinstance(turns, str):  # tables hold messages of mixed types as JSON text
        with contextlib.suppress(ValueError):
            turns = json.loads(turns)
    if isinstance(turns, list):
        return turns, 0
    if isinstance(pairs := row.get("texts"), list) and all(isinstance(pair, dict) for pair in pairs):  # The Cauldron
        return [{"role": role, "content": pair.get(role)} for pair in pairs for role in ("user", "assistant")], 0
    for asked, answered in (("prompt", "completion"), ("question", "answer")):
        if row.get(asked) and row.get(answered) is not None:
            prompt = _as_turns(row[asked], "user")
            return prompt + _as_turns(row[answered], "assistant"), len(prompt)
    raise BadRow(
        "it needs a list of messages under 'messages' or 'conversations', or 'prompt' and 'completion', "
        f"or 'question' and 'answer'. It has {', '.join(map(repr, list(row)[:8])) or 'nothing'}"
    )


def _as_turns(cell: Any, role: str) -> list[Any]:
    return cell if isinstance(cell, list) else [{"role": role, "content": str(cell)}]


def _is_learned(turn: dict[str, Any]) -> bool:
    """OpenAI's `weight` and ms-swift's `loss` switch an answer off. The JSON reader leaves numbers as text."""
    marks = {str(turn[key]) for key in ("weight", "loss") if turn.get(key) is not None}
    if others := marks - {"1", "1.0", "True"} - (off := {"0", "0.0", "False"}):
        raise BadRow(f"an answer has the weight {others.pop()}, which is neither 0 nor 1")
    return not marks & off


def _image_parts(messages: list[Message]) -> Iterator[dict[str, Any]]:
    return (part for message in messages for part in message["content"] if part["type"] == "image")


def _message(turn: Any, number: int, *, has_markers: bool) -> Message:
    if not isinstance(turn, dict):
        raise BadRow(f"message {number} must be an object with 'role' and 'content'")
    _refuse_unread(turn)
    speaker, content = turn.get("role") or turn.get("from"), turn.get("content") or turn.get("value") or ""
    if not (role := _ROLES.get(str(speaker).lower())):
        raise BadRow(f"message {number} has the role {speaker!r}, which is not system, user or assistant")
    parts = [_part(part, number) for part in (content if isinstance(content, list) else [content])]
    if role == "user" and all(part["type"] == "text" for part in parts):
        # In a row with no images the marker may be a word, but not where LLaVA puts it: there the image is missing.
        texts = [part["text"] for part in parts]
        if has_markers or any(text.startswith(_MARKER) or text.endswith(f"\n{_MARKER}") for text in texts):
            parts = [part for text in texts for part in _split_at_markers(text)]
    for part in parts:
        if part["type"] == "image" and role == "assistant":
            raise BadRow(f"message {number} is an answer with an image in it")
        if (text := part.get("text", "")) != text.encode(errors="ignore").decode():
            raise BadRow(f"message {number} holds half of a surrogate pair, which is not a character")
    return {"role": role, "content": parts}


def _split_at_markers(text: str) -> list[dict[str, Any]]:
    """The line break beside a marker belongs to it. The chat template decides what stands around an image."""
    pieces, parts = text.split(_MARKER), []
    for at, piece in enumerate(pieces):
        piece = piece.removeprefix("\n") if at else piece
        piece = piece.removesuffix("\n") if at < len(pieces) - 1 else piece
        parts += [{"type": "image"}] * bool(at) + [{"type": "text", "text": piece}] * bool(piece)
    return parts


def _part(part: Any, number: int) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    kind = part.get("type") if isinstance(part, dict) else None
    if kind == "text" and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    if kind in ("image", "image_url"):
        cell = next((part[key] for key in ("image", "path", "url", "image_url") if part.get(key)), None)
        return {"type": "image", "image": cell.get("url", cell) if isinstance(cell, dict) else cell}
    raise BadRow(f"message {number} has a part that is neither text nor an image: {str(part)[:60]}")
