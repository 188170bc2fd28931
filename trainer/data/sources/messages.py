"""One row of chat data, in the forms of transformers, TRL and LLaVA, as the messages that a chat template takes."""

from collections.abc import Iterator
from typing import Any

Message = dict[str, Any]
IMAGE_COLUMNS = ("images", "image")
_ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}
_MARKER = "<image>"
_NOT_READ = ("video", "videos", "audio", "audios", "tools", "tool_calls", "reasoning_content")


class BadRow(Exception):
    """What is wrong with a conversation. Whoever catches it names the row."""


def parse_row(row: Any) -> tuple[list[Message], tuple[int, ...], list[Any]]:
    """The messages, the indices of the answers to learn, and what the row has for each image, in their order."""
    if not isinstance(row, dict):
        raise BadRow("a row must be an object with 'messages'")
    _refuse_unread(row)
    turns, first_learned = _turns(row)
    listed = listed_images(row)
    # In a row with no images, only LLaVA's format gives the marker a meaning.
    has_markers = bool(listed) or not (row.get("messages") or row.get("completion"))
    messages = [_message(turn, number, has_markers=has_markers) for number, turn in enumerate(turns, 1)]
    answers = tuple(at for at, each in enumerate(messages) if each["role"] == "assistant" and at >= first_learned)
    questions = [at for at, each in enumerate(messages) if each["role"] == "user"]
    if not answers:
        raise BadRow("it has no answer from the assistant")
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
    cells = next((row[column] for column in IMAGE_COLUMNS if row.get(column)), [])
    return cells if isinstance(cells, list) else [cells]


def _refuse_unread(entry: dict[str, Any]) -> None:
    for key in filter(entry.get, _NOT_READ):
        raise BadRow(f"it has '{key}', and only text and images are read")


def _turns(row: dict[str, Any]) -> tuple[list[Any], int]:
    """And the first one that may be learned: of a prompt and a completion, only the completion is."""
    if isinstance(turns := row.get("messages") or row.get("conversations"), list):
        return turns, 0
    if isinstance(row.get("prompt"), list) and isinstance(row.get("completion"), list):
        return row["prompt"] + row["completion"], len(row["prompt"])
    raise BadRow("it needs a list of messages under 'messages', 'conversations', or 'prompt' and 'completion'")


def _image_parts(messages: list[Message]) -> Iterator[dict[str, Any]]:
    return (part for message in messages for part in message["content"] if part["type"] == "image")


def _message(turn: Any, number: int, *, has_markers: bool) -> Message:
    if not isinstance(turn, dict):
        raise BadRow(f"message {number} must be an object with 'role' and 'content'")
    _refuse_unread(turn)
    speaker, content = turn.get("role") or turn.get("from"), turn.get("content") or turn.get("value") or ""
    if not (role := _ROLES.get(str(speaker).lower())):
        raise BadRow(f"message {number} has the role {speaker!r}, which is not system, user or assistant")
    if isinstance(content, str):
        parts = _split_at_markers(content) if has_markers and role == "user" else [{"type": "text", "text": content}]
    else:
        parts = [_part(part, number) for part in (content if isinstance(content, list) else [content])]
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
    kind = part.get("type") if isinstance(part, dict) else None
    if kind == "text" and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    if kind in ("image", "image_url"):
        cell = next((part[key] for key in ("image", "path", "url", "image_url") if part.get(key)), None)
        return {"type": "image", "image": cell.get("url", cell) if isinstance(cell, dict) else cell}
    raise BadRow(f"message {number} has a part that is neither text nor an image: {str(part)[:60]}")
