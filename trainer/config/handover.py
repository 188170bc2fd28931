"""Hands work to a new Python process, which must find the same classes as this one."""

import json
import os
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from multiprocessing import spawn
from pathlib import Path
from typing import Any

from trainer.config.references import leaves
from trainer.config.schema import Config
from trainer.distributed.signals import exit_with_parent
from trainer.errors import InputError
from trainer.fields import allow_imports
from trainer.redaction import map_text, seal, unseal


@contextmanager
def hand_over(work: dict[str, Any], config: Config) -> Iterator[str]:
    """Yields the name of a file for `take_over`."""
    with tempfile.NamedTemporaryFile("w", prefix="trainer-job-", suffix=".json") as file:
        mark = uuid.uuid4().hex  # which no text in a checkpoint's config can hold
        handed = {"work": work, "parent": os.getpid(), "import_path": sys.path, "script": _script(config)}
        json.dump(map_text(handed, lambda text: seal(text, mark)) | {"mark": mark}, file)
        file.flush()
        yield file.name


def read_handed(file: str) -> dict[str, Any]:
    """A kill leaves the file behind, so its secrets travel in the environment."""
    sealed = json.loads(Path(file).read_text(encoding="utf-8"))
    return map_text(sealed, lambda text: unseal(text, sealed["mark"]))


def take_over(file: str) -> dict[str, Any]:
    handed = read_handed(file)
    exit_with_parent(handed["parent"])
    allow_imports(handed["import_path"])
    if handed["script"]:
        spawn.import_main_path(handed["script"])
    return handed["work"]


def _script(config: Config) -> str | None:
    """The calling script, if the config names classes that it defines. It is imported as multiprocessing does it."""
    if not any(str(value).startswith("__main__.") for _, value in leaves("", asdict(config))):
        return None
    if not (script := getattr(sys.modules["__main__"], "__file__", None)):
        raise InputError("The ranks cannot import a class that is defined in a notebook. Move it to a file.")
    return str(Path(script).resolve())
