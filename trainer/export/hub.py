"""`export.push_to_hub`: uploads an export to the Hugging Face Hub, in one commit."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from trainer.errors import InputError, RunError
from trainer.export.folder import CARD, ExportFolder
from trainer.families.settings import ExportConfig
from trainer.storage.files import EXPORT_MARKER, OwnedFolder

_WEIGHTS = (".safetensors", ".safetensors.index.json")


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


def prepare(options: ExportConfig) -> None:
    """Creates the repository if it is new, so that a wrong name or token is refused before any work."""
    api, name = _api(), options.push_to_hub
    with _explained(InputError, f"cannot write to {name}", "Run `hf auth login` with a token that may write there."):
        api.create_repo(name, private=options.private, exist_ok=True)
        is_private = api.repo_info(name).private
    if options.private and not is_private:
        raise InputError(f"export.push_to_hub: {name} is public. To publish the model there, add export.private=false.")
    if is_private and not options.private:
        raise InputError(f"export.private=false, but {name} is private. Make it public on the hub, or leave that out.")


def push(folder: Path, options: ExportConfig) -> str:
    """Only the export's own files and its card, whatever else is in the folder. Returns the repository's URL."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete

    api, name = _api(), options.push_to_hub
    card = [folder / CARD] if (folder / CARD).is_file() else []  # which is there to be edited
    files = {file.relative_to(folder).as_posix(): file for file in [*OwnedFolder(folder).files(), *card]}
    prepare(options)  # it may have been made public since the start
    with _explained(RunError, f"cannot upload to {name}", f"{folder} is whole. The same command tries again."):
        operations: list[Any] = [CommitOperationAdd(path, file) for path, file in files.items()]
        operations += map(CommitOperationDelete, _stale_weights(api.list_repo_files(name), list(files)))
        step = ExportFolder(folder, ()).marker()["step"]
        api.create_commit(name, operations, commit_message=f"Upload step {step}")
    return f"{api.endpoint}/{name}"


def _stale_weights(present: list[str], uploaded: list[str]) -> list[str]:
    """An earlier export's weights in other shards, which a loader might take in place of the new ones."""
    if EXPORT_MARKER not in present:
        return []
    models = {PurePosixPath(path).parent for path in uploaded if path.endswith(_WEIGHTS) and "/" in path}
    old = [path for path in present if path.endswith(_WEIGHTS) and path not in uploaded]
    return [path for path in old if PurePosixPath(path).parent in models]
