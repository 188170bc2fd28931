"""The conversations of a run."""

import copy
import json
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from PIL import Image

from trainer.data.columns import text_of
from trainer.data.dataset import ProgressBar, no_progress_bar
from trainer.data.listing import Needs
from trainer.data.measured_rows import MeasuredRows
from trainer.data.records import Record
from trainer.data.settings import DataConfig, Source
from trainer.data.sources.messages import Message
from trainer.errors import InputError
from trainer.storage.files import digest

_GONE = object()
Field = tuple[Any, ...]
"""The keys that lead to a value of a conversation, such as `("messages", 1, "name")` or `("options", "tools")`."""


@dataclass(frozen=True, slots=True)
class Conversation:
    name: str
    """Its file and row."""
    messages: list[Message]
    """As a chat template takes them, with `{"type": "image"}` in the place of each image."""
    answers: tuple[int, ...]
    """The indices of the messages that are learned."""
    records: tuple[Record, ...] = ()
    """One for each image."""
    options: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for the chat template, such as `tools`."""
    plain: tuple[int, ...] = ()
    """The indices of the messages whose content the row has as a string."""
    developer: tuple[int, ...] = ()
    """The indices of the system messages whose role the row calls `developer`."""
    left_out: dict[Field, str] = field(default_factory=dict)
    """The fields that turn out to have no effect, each with the words of its warning, if it needs one."""

    def images(self) -> list[Image.Image]:
        return [record.decoded() for record in self.records]

    def question(self, text: str | None = None) -> "Conversation":
        """All that comes before the last answer. With `text`, that question about the same images instead."""
        messages = self.messages[: self.answers[-1]]
        count = sum(part["type"] == "image" for message in messages for part in message["content"])
        if text is not None:
            messages = [{"role": "user", "content": [*[{"type": "image"}] * count, {"type": "text", "text": text}]}]
            return replace(self, messages=messages, answers=(), records=self.records[:count], plain=(), developer=())
        return replace(self, messages=messages, answers=(), records=self.records[:count])

    def text(self, message: int) -> str:
        return " ".join(part["text"] for part in self.messages[message]["content"] if part["type"] == "text")

    def extra_fields(self) -> Iterator[tuple[Field, Any]]:
        """All but the roles, the texts and the places of images."""
        yield from ((("options", key), value) for key, value in self.options.items())
        for at, message in enumerate(self.messages):
            for key in (key for key in message if key not in ("role", "content")):
                yield ("messages", at, key), message[key]
            for index, part in enumerate(message["content"]):
                for key in (key for key in part if key not in ("type", "text")):
                    yield ("messages", at, "content", index, key), part[key]

    def changed(self, field: Field, value: Any) -> "Conversation":
        return replace(self, **{field[0]: _changed(getattr(self, field[0]), field[1:], value)})

    def without(self, field: Field) -> "Conversation":
        return self.changed(field, _GONE)


def _changed(tree: Any, keys: Field, value: Any) -> Any:
    tree = copy.copy(tree)
    if len(keys) > 1:
        tree[keys[0]] = _changed(tree[keys[0]], keys[1:], value)
    elif value is _GONE:
        del tree[keys[0]]
    else:
        tree[keys[0]] = value
    return tree


class Conversations(MeasuredRows[Conversation]):
    def __init__(
        self,
        key: str,
        path: str | None,
        config: DataConfig,
        measure: Callable[[Conversation], int],
        progress_bar: ProgressBar = no_progress_bar,
        ignored: Collection[str] = (),
    ) -> None:
        """`measure` gives a conversation's length, or raises `BadRow` if the model cannot take it.

        It may add to the conversation's `left_out`. The fields that are named in `ignored` are not read.
        """
        if not path:
            raise InputError(f"{key} is not set. Give it a .json or .jsonl file of conversations.")
        self._released_digests: list[str] = []
        self._is_released = config.version == 1
        needs = Needs(unit="conversation", ignored_fields=tuple(ignored))
        super().__init__(Source(key, path), config, needs, measure, progress_bar)
        if not any(len(part.values) for part in self.tables[0].table["images"].chunks):
            self.warnings.append(f"No conversation in {path} has an image. They are read from 'images' or 'image'.")

    def _value(self, row: dict[str, Any], name: str, *, is_checked: bool) -> Conversation:
        [rows], records = self.tables, []
        for cell in row["images"]:
            record = rows.record(f"{name}: {text_of(cell['file'])}" if cell.get("file") else name, [cell], row)
            records.append(rows.checked(record) if is_checked else record)
        (messages, answers, options), (plain, developer, unread) = json.loads(row["text"]), json.loads(row["form"])
        left_out = {("row", key): f"have '{key}', which is not read" for key in unread}
        forms = tuple(plain), tuple(developer)
        return Conversation(name, messages, tuple(answers), tuple(records), options, *forms, left_out)

    def _remarks(self, value: Conversation) -> Iterable[str]:
        self._released_digests += [_released_digest(value)] if self._is_released else []
        return dict.fromkeys(filter(None, value.left_out.values()))

    def fingerprint(self) -> str:
        if not self._is_released:
            return super().fingerprint()
        of_row = dict(zip((self._lengths >= 0).nonzero()[0].tolist(), self._released_digests, strict=True))
        return digest("".join(of_row[self.row_of(index)] for index in range(len(self))))


def _released_digest(row: Conversation) -> str:
    """What `data.version=1` compares."""
    for unread in (keys for keys in row.left_out if keys[0] in ("messages", "options")):
        row = row.without(unread)
    images = [record.info[0].digest for record in row.records]
    return digest(ascii([row.messages, row.answers, images, *filter(None, [row.options])]))
