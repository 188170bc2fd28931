"""Rows of text that must suit a model, such as conversations. Each is measured at the start, or as it is read."""

import contextlib
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow.compute as pc

from trainer.data.dataset import ProgressBar, no_progress_bar, spread
from trainer.data.listing import Needs, Request
from trainer.data.order import Group
from trainer.data.records import BadRow
from trainer.data.settings import DataConfig, Source
from trainer.data.sources.chat_rows import report_faults
from trainer.data.table_dataset import TableDataset, warn_once
from trainer.errors import InputError
from trainer.seeding import Draws

T = TypeVar("T")
_MANY_ROWS = 5000
_LONGEST_CANDIDATES = 32


class MeasuredRows(TableDataset, Generic[T]):
    options = (
        *("split", "subset", "encoding", "follow_links", "skip_unreadable", "max_megapixels", "check"),
        *("shuffle_megabytes", "shard_cache_megabytes"),
    )
    """The `data.*` keys that it reads, beside those that every data set does."""
    key_column = "digest"

    def __init__(
        self, source: Source, config: DataConfig, needs: Needs, measure: Callable[[T], int], progress_bar: ProgressBar
    ) -> None:
        """`measure` gives a row's length, or raises `BadRow` if the model cannot take it."""
        own = replace(config, check="start", shuffle="global") if config.version == 1 else config
        super().__init__([Request(source, own, needs)], config, ("split", "subset"), progress_bar)
        self._measure: Callable[[T], int] | None = measure
        self._lengths = np.zeros(0, np.int32)
        if not self.is_checked_late:
            self._measure_all(measure, needs.unit, progress_bar if len(self) > _MANY_ROWS else no_progress_bar)
        if not len(self):
            message = f"{source.key}: there are no usable {needs.unit}s in {source.path}."
            raise InputError("\n".join([message, *self.warnings]))

    @abstractmethod
    def _value(self, row: dict[str, Any], name: str, *, is_checked: bool) -> T:
        """From a row of the index."""

    def _remarks(self, value: T) -> Iterable[str]:
        """On a row that has just been measured."""
        return ()

    def _read(self, index: int, *, is_checked: bool = False) -> tuple[T, str]:
        row = self.tables[0][self.row_of(index)]
        name = self.tables[0].layout.name_of(row)
        return self._value(row, name, is_checked=is_checked), name

    def _measure_all(self, measure: Callable[[T], int], unit: str, progress_bar: ProgressBar) -> None:
        faults, names, lengths = [], defaultdict(list), np.full(len(self), -1, np.int32)
        with progress_bar(f"checking {unit}s", 0, len(self)) as update:
            for index in range(len(self)):
                value, name = self._read(index)
                try:
                    lengths[index] = measure(value)
                    for words in self._remarks(value):
                        names[words].append(name)
                except BadRow as error:
                    faults.append(f"{name}: {error}")
                update(index + 1, "")
        self.warnings += [f"{warning}." for warning in report_faults(faults, unit, self._config)]
        self.warnings += [f"{len(own)} {unit}(s) {words}. The first is {own[0]}." for words, own in names.items()]
        self._lengths, self._measure = lengths, None
        self.chosen = self.without(np.flatnonzero(lengths < 0)).chosen

    def _measured(self, index: int) -> T:
        value, name = self._read(index, is_checked=True)
        if self._measure:
            try:
                self._measure(value)
            except BadRow as error:
                raise BadRow(f"{name}: {error}") from None
            for words in self._remarks(value):
                warn_once(f"Some rows {words}.", f" One is {name}.")
        return value

    def example(self, index: int, draws: Draws | None = None) -> T:
        return self.first_usable(index, self._measured)

    def groups(self) -> list[Group]:
        blocks = self.tables[0].blocks
        homes = self.column(lambda rows: rows.numbers("block", 0)) if blocks else None
        return [Group(np.arange(len(self), dtype=np.int32), len(self), 0, blocks, homes)]

    def longest(self) -> T:
        """If the rows are not all measured, it is among those with the most text, images or pixels."""
        if not self._measure:
            return self.example(int(self.of_samples(self._lengths).argmax()))
        table = self.tables[0].table
        characters, cells = pc.binary_length(table["text"]).to_numpy(), table["images"].combine_chunks()
        sizes = [characters]
        if len(flat := cells.flatten()):
            areas = flat.field("width").to_numpy().astype(float) * flat.field("height").to_numpy()
            sizes += [np.bincount(pc.list_parent_indices(cells).to_numpy(), areas, len(table))]
            sizes += [pc.list_value_length(cells).to_numpy() * (characters.max() + 1) + characters]
        lengths = {}
        for index in (at for size in sizes for at in np.argsort(self.of_samples(size))[-_LONGEST_CANDIDATES:].tolist()):
            with contextlib.suppress(BadRow):
                lengths[index] = self._measure(self._read(index)[0])
        return self.example(max(lengths, key=lengths.__getitem__, default=0))

    def showcase(self, count: int) -> list[T]:
        return [self.example(index) for index in spread(len(self), count)]
