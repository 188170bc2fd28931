"""What sources written against version 0.1 build on. New code has no use for any of it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainer.data.records import StoredImage
from trainer.data.settings import DataConfig


def as_records(config: DataConfig) -> DataConfig:
    """A listing then has `records`, in the order of their names, however large it is."""
    return replace(config, check="start", shuffle="global")


@dataclass(frozen=True, slots=True)
class Member(StoredImage):
    shard: str
    shard_stamp: str
    offset: int
    size: int

    def read(self) -> bytes:
        with Path(self.shard).open("rb") as opened:
            opened.seek(self.offset)
            return opened.read(self.size)

    def stamp(self) -> str:
        return f"{self.shard_stamp} {self.offset}"


@dataclass(frozen=True, slots=True)
class Cell(StoredImage):
    table: Any
    table_stamp: str
    column: str
    row: int

    def read(self) -> bytes:
        value = self.table.column(self.column)[self.row].as_py()
        return value["bytes"] if isinstance(value, dict) else value

    def stamp(self) -> str:
        return f"{self.table_stamp} {self.column} {self.row}"
