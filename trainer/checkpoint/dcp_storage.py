"""torch.distributed.checkpoint's own file format, written to and read from a `Folder`."""

import dataclasses
import functools
import io
import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import PurePath, PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.planner import LoadItemType

from trainer.checkpoint.manifest import Manifest, new_file
from trainer.errors import InputError, RunError
from trainer.storage.folders import Folder

_METADATA_NAMES = {
    "torch": ("Size",),
    "torch.serialization": ("_get_layout",),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "ChunkStorageMetadata", "BytesStorageMetadata"),
    ),
}


class _MetadataUnpickler(pickle.Unpickler):
    """A checkpoint may be anyone's, and a pickle calls whatever it names."""

    def find_class(self, module: str, name: str) -> Any:
        if name in _METADATA_NAMES.get(module, ()):
            return super().find_class(module, name)
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if module.startswith("pathlib") and name == "PosixPath":
            return PurePosixPath  # which cannot touch a file
        raise pickle.UnpicklingError(f"it names {module}.{name}")


@functools.lru_cache(1)  # an export or a resume reads a checkpoint in several parts
def _parsed_metadata(content: bytes) -> Any:
    return _MetadataUnpickler(io.BytesIO(content)).load()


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
        self.fs, self._folder = _Files(folder), folder

    def read_metadata(self, *arguments: Any, **options: Any) -> dcp.Metadata:
        content = self._folder.read(".metadata")
        try:
            metadata = _parsed_metadata(content)
            if not isinstance(metadata, dcp.Metadata):
                raise pickle.UnpicklingError(f"it holds a {type(metadata).__name__}")
        except Exception as error:  # a pickle's faults come as nearly any class
            raise InputError(f"The .metadata of {self._folder} is not a list of tensors: {error}.") from None
        return metadata

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Any:
        """torch reads a tensor with `weights_only`, and anything else as a whole pickle."""
        for item in plan.items:
            if item.type == LoadItemType.BYTE_IO:
                raise InputError(f"{self._folder} holds a pickle for {item.dest_index.fqn}, and not a tensor.")
        try:
            return super().read_data(plan, planner)
        except pickle.UnpicklingError:
            raise InputError(f"{self._folder} holds Python objects in place of tensors.") from None

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        """In the order of the files, so that no block of a remote one is fetched twice."""
        items = sorted(plan.items, key=lambda item: self.storage_data[item.storage_index].offset)
        return dataclasses.replace(plan, items=items)


@contextmanager
def reported(action: str, advice: str = "", kind: type[RunError] = RunError) -> Iterator[None]:
    """DCP raises one exception that holds every rank's traceback. Users need the cause and the rank."""
    try:
        yield
    except CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        if isinstance(cause, RunError):
            raise cause from None
        raise kind(f"{action}: rank {rank}: {_root_cause(cause)}.{advice}") from None
    except OSError as error:
        raise kind(f"{action}: {_root_cause(error)}.{advice}") from None


def _root_cause(error: BaseException) -> str:
    """torch.save hides a full disk behind an error of its own."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, OSError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, OSError) and cause.strerror:
        return cause.strerror + (f" ({cause.filename})" if cause.filename else "")
    return f"{type(error).__name__}: {error}"
