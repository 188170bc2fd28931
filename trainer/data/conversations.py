"""The conversations of a run. Every row and every image is checked before training."""

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

from PIL import Image

from trainer.data.cache import Memo
from trainer.data.dataset import Dataset, Indices, ProgressBar, no_progress_bar, spread
from trainer.data.inspection import inspect
from trainer.data.records import Listing, Record
from trainer.data.settings import DataConfig
from trainer.data.sources.chat_rows import ChatRows, read_chat_rows
from trainer.data.sources.messages import BadRow, Message, parse_row
from trainer.errors import InputError
from trainer.seeding import Draws
from trainer.storage.files import digest

_SHOWN_FAULTS = 10
_MANY_ROWS = 5000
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


def _content_of(row: Conversation) -> list[Any]:
    """What is trained on."""
    for unread in (keys for keys in row.left_out if keys[0] in ("messages", "options")):
        row = row.without(unread)
    images = [record.info[0].digest for record in row.records]
    return [row.messages, row.answers, images, *filter(None, [row.options])]


class Conversations(Dataset):
    options = ("split", "subset", "encoding", "follow_links", "skip_unreadable", "max_megapixels")
    """The `data.*` keys that it reads, beside those that every data set does."""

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
        super().__init__()
        if not path:
            raise InputError(f"{key} is not set. Give it a .json or .jsonl file of conversations.")
        source = read_chat_rows(key, path, config)
        source.ignored = ignored
        rows = _parsed(source, faults := list[str]())
        self._report(faults, config)
        records = {id(record): record for row in rows for record in row.records}
        inspect(listing := Listing(source.kind, list(records.values())), config, Memo(path, config), progress_bar)
        self.warnings += [*source.warnings, *(f"{warning}, with their conversations." for warning in listing.warnings)]
        self.rows: list[Conversation] = []
        self._lengths: list[int] = []
        faults, bar = [], progress_bar if len(rows) > _MANY_ROWS else no_progress_bar
        with bar("checking conversations", 0, len(rows)) as update:
            for done, row in enumerate(rows, 1):
                try:
                    if all(record.info for record in row.records):
                        self._lengths.append(measure(row))
                        self.rows.append(row)
                except BadRow as error:
                    faults.append(f"{row.name}: {error}")
                update(done, "")
        self._report(faults, config)
        if not self.rows:
            raise InputError("\n".join([f"{key}: there are no usable conversations in {path}.", *self.warnings]))
        self._warn_of_fields()
        counts = [len(row.records) for row in self.rows]
        if not any(counts):
            self.warnings.append(f"No conversation in {path} has an image. They are read from 'images' or 'image'.")
        self.summary.append(
            f"{len(counts)} conversation(s) in {path} ({source.kind}): {counts.count(0)} with no image, "
            f"{sum(count > 1 for count in counts)} with several"
        )

    def _report(self, faults: list[str], config: DataConfig) -> None:
        shown = [*faults[:_SHOWN_FAULTS], *[f"and {len(faults) - _SHOWN_FAULTS} more"] * (len(faults) > _SHOWN_FAULTS)]
        listed = "\n  ".join([f"{len(faults)} conversation(s) cannot be used:", *shown])
        if faults and not config.skip_unreadable:
            raise InputError(f"{listed}\nMend them, or leave them out with data.skip_unreadable=true.")
        self.warnings += [f"{listed}\nThey are left out."] if faults else []

    def _warn_of_fields(self) -> None:
        names: dict[str, list[str]] = defaultdict(list)
        for row in self.rows:
            for words in dict.fromkeys(filter(None, row.left_out.values())):
                names[words].append(row.name)
        self.warnings += [
            f"{len(rows)} conversation(s) {words}. The first is {rows[0]}." for words, rows in names.items()
        ]

    def __len__(self) -> int:
        return len(self.rows)

    def example(self, index: int, draws: Draws | None = None) -> Conversation:
        return self.rows[index]

    def fingerprint(self) -> str:
        """Of the content alone, so the files may move or change their format."""
        return digest("".join(digest(ascii(_content_of(row))) for row in self.rows))

    def subset(self, indices: Indices) -> Self:
        part = copy.copy(self)
        part.rows, part._lengths = [self.rows[at] for at in indices], [self._lengths[at] for at in indices]
        return part

    def longest(self) -> Conversation:
        return self.rows[self._lengths.index(max(self._lengths))]

    def showcase(self, count: int) -> list[Conversation]:
        return [self.rows[index] for index in spread(len(self), count)]


def _parsed(source: ChatRows, faults: list[str]) -> list[Conversation]:
    rows: list[Conversation] = []
    shared: dict[Any, Record] = {}  # an image that several rows name is checked once
    for where, row in source.rows:
        try:
            chat = parse_row(row, source.ignored)
            found = [source.image(cell, where) for cell in chat.images]
        except BadRow as error:
            faults.append(f"{where}: {error}")
        else:
            records = tuple(shared.setdefault(record.images[0].stamp(), record) for record in found)
            left_out = {("row", key): f"have '{key}', which is not read" for key in chat.unread}
            forms = chat.plain, chat.developer
            rows.append(Conversation(where, chat.messages, chat.answers, records, chat.options, *forms, left_out))
    return rows
