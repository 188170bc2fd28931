"""torch.distributed.checkpoint's own file format, written to and read from a `Folder`."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystem

from trainer.checkpoint.folders import Folder
from trainer.checkpoint.manifest import Manifest, new_file


class _Files(FileSystem):
    """DCP writes `.metadata.tmp` and renames it. Here the manifest commits, so that file gets its name at once."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.written: Manifest = {}

    @contextmanager
    def create_stream(self, path: str | os.PathLike, mode: str) -> Iterator[Any]:
        name = PurePath(path).name.removesuffix(".tmp")
        with self._folder.open(name) if mode == "rb" else new_file(self._folder, name, self.written) as stream:
            yield stream

    def exists(self, path: str | os.PathLike) -> bool:
        return False

    def mkdir(self, path: str | os.PathLike) -> None:
        pass

    def rename(self, path: str | os.PathLike, new_path: str | os.PathLike) -> None:
        pass


class Writer(dcp.FileSystemWriter):
    """Rank 0 calls `begin` before any rank writes."""

    def __init__(self, folder: Folder, begin: Callable[[], None]) -> None:
        # Copying ahead uses a CUDA stream, which from a background thread would be on GPU 0 for every rank.
        super().__init__(folder.name, sync_files=False, per_thread_copy_ahead=0)
        self.fs = files = _Files(folder)
        self.written, self._begin = files.written, begin

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        self._begin()
        return super().prepare_global_plan(plans)

    def write_data(self, *arguments: Any) -> Any:
        """Turns a failed write into a plain OSError, whose cause survives the trip to the other ranks."""
        try:
            return super().write_data(*arguments)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


class Reader(dcp.FileSystemReader):
    def __init__(self, folder: Folder) -> None:
        super().__init__(folder.name)
        self.fs = _Files(folder)

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        """In the order of the files, so that no block of a remote one is fetched twice."""
        items = sorted(plan.items, key=lambda item: self.storage_data[item.storage_index].offset)
        return dataclasses.replace(plan, items=items)
