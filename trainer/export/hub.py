"""`export.push_to_hub`: uploads an export to the Hugging Face Hub, in one commit."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from trainer.errors import InputError, RunError, some_of
from trainer.export.folder import ExportFolder, is_weight_file
from trainer.families.settings import ExportConfig
from trainer.storage.files import EXPORT_MARKER


def _api() -> Any:
    from huggingface_hub import HfApi

    return HfApi(endpoint=os.environ.get("HF_ENDPOINT") or None)


@contextmanager
def _explained(kind: type[RunError], fault: str, advice: str) -> Iterator[None]:
    try:
        yield
    except RunError:
        raise
    except Exception as error:  # the HTTP client's own errors come through as they are
        reason = " ".join(str(error).split())[:400]
        raise kind(f"export.push_to_hub: {fault} ({reason}). {advice}") from None


def prepare(options: ExportConfig) -> list[str]:
    """Creates the repository if it is new, so that a wrong name or token is refused before any work. Lists it."""
    api, name = _api(), options.push_to_hub
    with _explained(InputError, f"cannot write to {name}", "Run `hf auth login` with a token that may write there."):
        api.create_repo(name, private=options.private, exist_ok=True)
        is_private, present = api.repo_info(name).private, api.list_repo_files(name)
    if options.private and not is_private:
        raise InputError(f"export.push_to_hub: {name} is public. To publish the model there, add export.private=false.")
    if is_private and not options.private:
        raise InputError(f"export.private=false, but {name} is private. Make it public on the hub, or leave that out.")
    if EXPORT_MARKER not in present and any(path.endswith((".safetensors", ".bin")) for path in present):
        raise InputError(f"export.push_to_hub: {name} holds a model that is no export of ours. Name another.")
    return present


def push(folder: Path, options: ExportConfig) -> str:
    """Only the export's own files and its card, whatever else is in the folder. Returns the repository's URL."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete

    api, name = _api(), options.push_to_hub
    marker = ExportFolder(folder, ()).marker()
    files = {path: folder / path for path in (*marker["files"], EXPORT_MARKER)}
    home = folder.resolve()
    if lost := [path for path, file in files.items() if not file.is_file() or file.resolve() != home / path]:
        raise InputError(f"export.push_to_hub: {folder} lacks {some_of(lost)}, or has a link there. Export it again.")
    present = prepare(options)  # it may have been made public since the start
    with _explained(RunError, f"cannot upload to {name}", f"{folder} is whole. The same command tries again."):
        operations: list[Any] = [CommitOperationAdd(path, file) for path, file in files.items()]
        operations += map(CommitOperationDelete, _stale_weights(present, list(files)))
        api.create_commit(name, operations, commit_message=f"Upload step {marker['step']}")
    return f"{api.endpoint}/{name}"


def _stale_weights(present: list[str], uploaded: list[str]) -> list[str]:
    """An earlier export's, which a loader might take in place of the new ones."""
    folders = {PurePosixPath(path).parent for path in uploaded}
    others = (PurePosixPath(path) for path in present if path not in uploaded)
    return [str(path) for path in others if path.parent in folders and is_weight_file(path)]
