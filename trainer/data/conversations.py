"""The conversations of a run. Every row and every image is checked before training."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from PIL import Image

from trainer.config.schema import DataConfig
from trainer.data import images
from trainer.data.dataset import Dataset, spread
from trainer.data.inspection import ProgressBar, inspect, no_progress_bar, reason
from trainer.data.memo import Memo
from trainer.data.records import Listing, Record
from trainer.data.sources.chat_rows import ChatRows, read_chat_rows
from trainer.data.sources.messages import BadRow, Message, parse_row
from trainer.errors import InputError
from trainer.files import digest
from trainer.seeding import Draws

_SHOWN_FAULTS = 10
_MANY_ROWS = 5000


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

    def images(self) -> list[Image.Image]:
        return list(map(_decoded, self.records))

    def question(self, text: str | None = None) -> "Conversation":
        """All that comes before the last answer. With `text`, that question about the same images instead."""
        messages = self.messages[: self.answers[-1]]
        count = sum(part["type"] == "image" for message in messages for part in message["content"])
        if text is not None:
            messages = [{"role": "user", "content": [*[{"type": "image"}] * count, {"type": "text", "text": text}]}]
        return replace(self, messages=messages, answers=(), records=self.records[:count])

    def text(self, message: int) -> str:
        return " ".join(part["text"] for part in self.messages[message]["content"] if part["type"] == "text")


def _decoded(record: Record) -> Image.Image:
    try:
        if digest(data := record.images[0].read()) != record.facts[0].digest:
            raise ValueError("it has changed since the run started")
        return record.images[0].decode(data)
    except images.ERRORS as error:
        raise InputError(f"Cannot read the image {record.name}: {reason(error)}.") from None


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
    ) -> None:
        """`measure` gives a conversation's length, or raises `BadRow` if the model cannot take it."""
        super().__init__()
        if not path:
            raise InputError(f"{key} is not set. Give it a .json or .jsonl file of conversations.")
        source = read_chat_rows(key, path, config)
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
                    if all(record.facts for record in row.records):
                        self._lengths.append(measure(row))
                        self.rows.append(row)
                except BadRow as error:
                    faults.append(f"{row.name}: {error}")
                update(done, "")
        self._report(faults, config)
        if not self.rows:
            raise InputError("\n".join([f"{key}: there are no usable conversations in {path}.", *self.warnings]))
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

    def __len__(self) -> int:
        return len(self.rows)

    def example(self, index: int, draws: Draws | None = None) -> Conversation:
        return self.rows[index]

    def fingerprint(self) -> str:
        """Of the content alone, so the files may move or change their format."""
        rows = ([row.messages, row.answers, [record.facts[0].digest for record in row.records]] for row in self.rows)
        return digest("".join(digest(ascii(row)) for row in rows))

    def subset(self, indices: Sequence[int]) -> Self:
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
            messages, answers, cells = parse_row(row)
            found = [source.image(cell, where) for cell in cells]
        except BadRow as error:
            faults.append(f"{where}: {error}")
        else:
            records = tuple(shared.setdefault(record.images[0].stamp(), record) for record in found)
            rows.append(Conversation(where, messages, answers, records))
    return rows
