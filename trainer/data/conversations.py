"""The conversations of a run, and the check of each against the model."""

import contextlib
import copy
import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow.compute as pc
from PIL import Image

from trainer.data.columns import text_of
from trainer.data.dataset import ProgressBar, no_progress_bar, spread
from trainer.data.listing import Needs, Request
from trainer.data.order import Group
from trainer.data.records import BadRow, Record
from trainer.data.settings import DataConfig, Source
from trainer.data.sources.chat_rows import report_faults
from trainer.data.sources.messages import Message
from trainer.data.table_dataset import TableDataset, warn_once
from trainer.errors import InputError
from trainer.seeding import Draws
from trainer.storage.files import digest

_MANY_ROWS = 5000
_LONGEST_CANDIDATES = 32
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


class Conversations(TableDataset):
    options = (
        *("split", "subset", "encoding", "follow_links", "skip_unreadable", "max_megapixels", "check"),
        *("shuffle_megabytes", "shard_cache_megabytes"),
    )
    """The `data.*` keys that it reads, beside those that every data set does."""
    key_column = "digest"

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
        own = replace(config, check="start", shuffle="global") if config.version == 1 else config
        request = Request(Source(key, path), own, Needs(conversations=True, ignored_fields=tuple(ignored)))
        super().__init__([request], config, ("split", "subset"), progress_bar)
        self._measure: Callable[[Conversation], int] | None = measure
        self._lengths = np.zeros(0, np.int32)
        self._released_digests: list[str] = []
        if not self.is_checked_late:
            self._check_all(progress_bar)
        if not len(self):
            raise InputError("\n".join([f"{key}: there are no usable conversations in {path}.", *self.warnings]))

    def _check_all(self, progress_bar: ProgressBar) -> None:
        assert self._measure
        faults, names, lengths = [], defaultdict(list), np.full(len(self), -1, np.int32)
        with (progress_bar if len(self) > _MANY_ROWS else no_progress_bar)(
            "checking conversations", 0, len(self)
        ) as update:
            for index in range(len(self)):
                row = self._conversation(index)
                try:
                    lengths[index] = self._measure(row)
                    for words in dict.fromkeys(filter(None, row.left_out.values())):
                        names[words].append(row.name)
                except BadRow as error:
                    faults.append(f"{row.name}: {error}")
                self._released_digests += [_released_digest(row)] if self._config.version == 1 else []
                update(index + 1, "")
        self.warnings += [f"{warning}." for warning in report_faults(faults, self._config)]
        self.warnings += [f"{len(own)} conversation(s) {words}. The first is {own[0]}." for words, own in names.items()]
        self._lengths, self._measure = lengths, None
        self.chosen = self.without(np.flatnonzero(lengths < 0)).chosen

    def _conversation(self, index: int) -> Conversation:
        [rows] = self.tables
        row = rows[self.row_of(index)]
        name = rows.layout.name_of(row)
        (messages, answers, options), (plain, developer, unread) = json.loads(row["text"]), json.loads(row["form"])
        files = (text_of(cell.get("file")) for cell in row["images"])
        names = (f"{name}: {file}" if file else name for file in files)
        records = tuple(rows.record(own, [cell], row) for own, cell in zip(names, row["images"], strict=True))
        left_out = {("row", key): f"have '{key}', which is not read" for key in unread}
        return Conversation(name, messages, tuple(answers), records, options, tuple(plain), tuple(developer), left_out)

    def _checked(self, index: int) -> Conversation:
        row = self._conversation(index)
        if self._measure:
            row = replace(row, records=tuple(map(self.tables[0].checked, row.records)))
            try:
                self._measure(row)
            except BadRow as error:
                raise BadRow(f"{row.name}: {error}") from None
            for words in filter(None, row.left_out.values()):
                warn_once(f"Some conversations {words}.", f" One is {row.name}.")
        return row

    def example(self, index: int, draws: Draws | None = None) -> Conversation:
        return self.first_usable(index, self._checked)

    def groups(self) -> list[Group]:
        blocks = self.tables[0].blocks
        homes = self.column(lambda rows: rows.numbers("block", 0)) if blocks else None
        return [Group(np.arange(len(self)), len(self), 0, blocks, homes)]

    def fingerprint(self) -> str:
        if self._config.version != 1:
            return super().fingerprint()
        return digest("".join(self.of_samples(np.array(self._released_digests))))

    def longest(self) -> Conversation:
        """Where rows are not measured at the start, it is among those with the most text or the most pixels."""
        if not self._measure:
            return self.example(int(self.of_samples(self._lengths).argmax()))
        table = self.tables[0].table
        characters, pixels = pc.binary_length(table["text"]).to_numpy(), np.zeros(len(table))
        cells = table["images"].combine_chunks()
        if len(flat := cells.flatten()):
            areas = flat.field("width").to_numpy().astype(float) * flat.field("height").to_numpy()
            pixels = np.bincount(pc.list_parent_indices(cells).to_numpy(), areas, len(table))
        counts = pc.list_value_length(cells).to_numpy()
        sizes = (self.of_samples(size) for size in (characters, pixels, counts * (characters.max() + 1) + characters))
        lengths = {}
        for index in (at for size in sizes for at in np.argsort(size)[-_LONGEST_CANDIDATES:].tolist()):
            with contextlib.suppress(BadRow):
                lengths[index] = self._measure(self._conversation(index))
        return self.example(max(lengths, key=lengths.__getitem__, default=0))

    def showcase(self, count: int) -> list[Conversation]:
        return [self.example(index) for index in spread(len(self), count)]


def _released_digest(row: Conversation) -> str:
    """What `data.version=1` compares."""
    for unread in (keys for keys in row.left_out if keys[0] in ("messages", "options")):
        row = row.without(unread)
    images = [record.info[0].digest for record in row.records]
    return digest(ascii([row.messages, row.answers, images, *filter(None, [row.options])]))
