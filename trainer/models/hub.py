"""Finds a model's folder: on disk, or in the cache of the Hugging Face Hub, fetching only the files asked for."""

import contextlib
import functools
import importlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainer.errors import InputError
from trainer.models.weights import find_files, patterns_to_try

CONFIG_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.spm", "*.codes", "*.tokenizer")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def _client() -> Any:
    """A job with only local models does not pay for importing it."""
    return importlib.import_module("huggingface_hub")


class Location:
    """What the config key `key` points at."""

    def __init__(self, key: str, path: str, revision: str | None = None) -> None:
        self.key, self.path, self._revision = key, path, revision
        self.root = Path(path).expanduser()
        self.on_hub = not self.root.exists()
        if self.on_hub and not _HUB_ID.fullmatch(path):
            raise InputError(f"{key}: {path} does not exist, and is not a hub id such as owner/name.")
        if self.root.is_file():
            raise InputError(f"{key}: {path} is a file. Give a folder that save_pretrained wrote, or a hub id.")
        if revision and not self.on_hub:
            raise InputError(f"pipeline.revision applies to a hub id, but {path} is a folder.")
        self._unreachable: Exception | None = None
        self.fetch(CONFIG_FILES)

    def fetch(self, patterns: Sequence[str]) -> None:
        """Without the hub, a part of those files will do: the stock loaders cache only the ones that they read."""
        if not self.on_hub:
            return
        try:
            folder = _client().snapshot_download(self.path, revision=self._revision, allow_patterns=list(patterns))
            self.root = Path(folder)
        except Exception as error:  # the HTTP client's own errors come through as they are
            if not (cached := getattr(error, "snapshot_path", None)):
                raise self._refusal(error) from None
            self.root, self._unreachable = Path(cached), error

    def _refusal(self, error: Exception) -> InputError:
        return InputError(f"{self.key}: cannot get {self.path} from the Hugging Face Hub. {self._why(error)}")

    @functools.cached_property
    def _files(self) -> set[str]:
        """On disk, and on the hub if it answers."""
        files = {file.relative_to(self.root).as_posix() for depth in ("*", "*/*") for file in self.root.glob(depth)}
        if self.on_hub and not self._unreachable:
            with contextlib.suppress(Exception):  # `fetch` says what is wrong, once a file is missed
                files.update(_client().list_repo_files(self.path, revision=self._revision))
        return files

    def has_variant(self, subfolder: str, variant: str) -> bool:
        folder = re.escape(f"{subfolder}/") if subfolder else ""
        pattern = re.compile(rf"{folder}[^/]+\.{re.escape(variant)}[.-][^/]+")
        return any(map(pattern.fullmatch, self._files))

    def fetch_weights(self, subfolder: str, stem: str, variant: str | None) -> Path:
        """A repository may hold several variants of each model. Stops at the first that it has."""
        self._unreachable = None
        for patterns in patterns_to_try(stem, variant):
            self.fetch([str(Path(subfolder, pattern)) for pattern in patterns])
            files = find_files(self.root / subfolder, stem, variant)
            if files and all(file.is_file() for file in files):
                return self.root / subfolder
        if self._unreachable:
            raise self._refusal(self._unreachable)
        return self.root / subfolder

    def _why(self, error: Exception) -> str:
        errors = importlib.import_module("huggingface_hub.errors")
        if isinstance(error, errors.GatedRepoError):
            return f"It is gated: accept its terms at https://huggingface.co/{self.path}, then run `hf auth login`."
        if isinstance(error, errors.RevisionNotFoundError):
            return f"It has no revision '{self._revision}'."
        if isinstance(error, errors.RepositoryNotFoundError):
            return "There is no such folder here and no such public model. If it is private, run `hf auth login`."
        reason = str(error.__cause__ or error).strip().split("\n")[0]
        return f"The hub is unreachable or refused, and the model is not cached ({reason}). A local folder works too."
