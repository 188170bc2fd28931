"""A data set whose rows are those of one index or more. Images, pairs, prompts and conversations share all of this."""

import bisect
import functools
import itertools
import logging
import math
import os
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from trainer.data.cache import Memo
from trainer.data.columns import keys_of
from trainer.data.dataset import Dataset, Indices, ProgressBar
from trainer.data.index import open_index
from trainer.data.listing import Request
from trainer.data.processes import in_processes
from trainer.data.records import GO_ON, BadRow
from trainer.data.rows import Rows
from trainer.data.settings import DataConfig
from trainer.errors import InputError, printable
from trainer.seeding import derive_seed
from trainer.storage.files import digest

T = TypeVar("T")
_NEIGHBOURS, _MOST_TRIES = 8, 100
"""Of the search for a sample to take the place of a bad one."""
_MOST_ROWS_IN_A_RANK = 100_000
_warned: set[tuple[int, str]] = set()
log = logging.getLogger(__name__)


class TableDataset(Dataset):
    key_column = "image.digest"

    def __init__(
        self, requests: Sequence[Request], config: DataConfig, options: Collection[str], progress_bar: ProgressBar
    ) -> None:
        """`options` are the keys that only some kinds of source read."""
        self._config, self._sources = config, [request.source for request in requests]
        self.tables = [open_index(request, progress_bar) for request in requests]
        self._starts = [0, *itertools.accumulate(map(len, self.tables))]
        super().__init__(self._starts[-1])
        self.summary += [line for rows in self.tables for line in rows.notes["summary"]]
        self.warnings += [line for source in self._sources for line in source.warnings]
        self.warnings += [line for rows in self.tables for line in rows.notes["warnings"]]
        self.warnings += _check_cache([rows for rows in self.tables if rows.is_remote and rows.working_bytes], config)
        if self._sources[0].key.startswith("data"):
            self.warnings += config.warnings_of_unread(
                set(options).difference(*(t.notes["options"] for t in self.tables))
            )

    @property
    def is_checked_late(self) -> bool:
        return any(rows.is_late for rows in self.tables)

    def locate(self, index: int) -> tuple[int, int]:
        """Its source, and its row there."""
        row = self.row_of(index % len(self))
        source = bisect.bisect_right(self._starts, row) - 1
        return source, row - self._starts[source]

    def column(self, of_table: Callable[[Rows], np.ndarray]) -> np.ndarray:
        parts = list(map(of_table, self.tables))
        return self.of_samples(parts[0] if len(parts) == 1 else np.concatenate(parts))

    def source_column(self) -> np.ndarray:
        return self.column(lambda rows: np.broadcast_to(np.int16(self.tables.index(rows)), len(rows)))

    def fetch(self, index: int) -> None:
        source, row = self.locate(index)
        self.tables[source].fetch(row)

    def content_keys(self) -> np.ndarray:
        return self.column(lambda rows: keys_of(rows.columns[self.key_column]))

    def fingerprint(self) -> str:
        """Of the content alone, so the files may move or change their format."""
        sources = [(source.weight, source.sampling()) for source in self._sources]
        return digest(f"{[rows.notes['digests'] for rows in self.tables]} {sources} {self._choice_digest()}")

    def _choice_digest(self) -> str:
        return "" if self.chosen is None else digest(self.chosen.tobytes())

    def part_digests(self) -> dict[str, Any]:
        parts = sorted({part for rows in self.tables for part in rows.notes["digests"]})
        return {f"{part}/all": digest(str([rows.notes["digests"].get(part) for rows in self.tables])) for part in parts}

    def held_out(self, fraction: float, most: int) -> list[int]:
        return self._remembered(f"held out {fraction} {most}", functools.partial(super().held_out, fraction, most))

    def copies_of(self, other: Dataset) -> list[int]:
        return self._remembered(f"copies of {other.fingerprint()}", functools.partial(super().copies_of, other))

    def _remembered(self, what: str, compute: Callable[[], list[int]]) -> list[int]:
        """For work on every row's digest, which would cost each start its time, and this rank its memory."""
        if len(self) <= _MOST_ROWS_IN_A_RANK:
            return compute()
        key = f"{self.fingerprint()} {self._config.version} {[source.validates for source in self._sources]} {what}"
        memo = Memo(f"/{digest(key)}", self._config)
        found = memo.get(key, lambda: in_processes([compute])[0])
        memo.save()
        return found

    def substitutes(self, index: int) -> Indices:
        """The samples that can take its place, in order and with itself among them."""
        return range(len(self))

    def _in_place_of(self, index: int) -> Iterator[int]:
        """Itself. Then the next ones, which are likely to be in the same block, and then some far apart."""
        yield index
        others = self.substitutes(index)
        place = bisect.bisect_left(others, index)
        for attempt in range(1, _MOST_TRIES):
            step = attempt if attempt <= _NEIGHBOURS else derive_seed("substitute", index, attempt)
            yield int(others[(place + step) % len(others)])

    def first_usable(self, index: int, read: Callable[[int], T]) -> T:
        """That sample or, if its row turns out bad, one to take its place."""
        for candidate in self._in_place_of(index % len(self)):
            try:
                return read(candidate)
            except BadRow as fault:
                if not self._config.skip_unreadable:
                    raise InputError(f"Cannot use {fault}. {GO_ON}") from None
                warn_once(f"Cannot use {fault}. Another sample takes its place.")
        raise InputError(f"{_MOST_TRIES} samples in a row cannot be used, so data.skip_unreadable gives up.")


def warn_once(message: str, detail: str = "") -> None:
    """From whichever rank or worker has met it, and so at the level that every rank logs."""
    if (os.getpid(), message) not in _warned:
        _warned.add((os.getpid(), message))
        log.error(shown := printable(message + detail))
        print(f"warning: {shown}", file=sys.stderr, flush=True)


def _check_cache(remote: Sequence[Rows], config: DataConfig) -> list[str]:
    limit, setting = config.shard_cache_bytes, f"data.shard_cache_megabytes={config.shard_cache_megabytes:g}"
    for rows in (rows for rows in remote if rows.layout.form == "parquet" and rows.block_sizes.max() > limit):
        needed = math.ceil(rows.block_sizes.max() / 1e3) / 1e3
        raise InputError(f"{setting} cannot hold a block of {rows.layout.root}, which takes {needed:g} MB.")
    if (needed := sum(rows.working_bytes for rows in remote)) <= limit:
        return []
    is_by_range = all(rows.layout.form == "tar" and not rows.fits_cache for rows in remote)
    effect = "each sample is a request of its own" if is_by_range else "blocks are downloaded many times an epoch"
    cure = f"Raise it to {math.ceil(needed / 1e3) / 1e3:g}"
    window = math.floor((limit - sum(2 * rows.block_sizes.max() for rows in remote)) / len(remote) / 1e3) / 1e3
    if window > 0:
        cure += f" or, for a new run, set {'data.shuffle=blocks ' * (config.shuffle in ('global', 'none'))}"
        cure += f"data.shuffle_megabytes={window:g}"
    return [
        f"The shuffle reads from {needed / 1e6:.3g} MB of shards at a time, which is more than {setting}, so "
        f"{effect}. {cure}."
    ]
