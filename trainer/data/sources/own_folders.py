"""Tells the folders that runs write, and those that have another job in this run, from the data around them."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from trainer.config.paths import RunPaths
from trainer.storage.files import CONFIG_HEADER, EXPORT_MARKER, RECORD

Reserved = Mapping[Path, str]
"""Real paths of folders that are not this source's data, each with the config key that names it."""
OUTPUT = "the output of a run"
_MARKS = (RECORD, EXPORT_MARKER, ".jobs")
_SAMPLE_FOLDER = re.compile(r"step-\d{8}-\d+")  # those of the first release have no record
_CACHE_ENTRIES = ("index", "encoded", "datasets", "shards")


def why_not_data(folder: Path, entries: Collection[str], reserved: Reserved) -> str | None:
    """For a folder below the one that the user named."""
    if _is_output(folder, entries, reserved):
        return OUTPUT
    if folder in reserved:
        return f"this run's {reserved[folder]}"
    return "a model" if "model_index.json" in entries else None


def own_entries(root: Path, entries: Collection[str], reserved: Reserved) -> set[str]:
    """The folder that the user named is data even if a run writes there too. These are the run's part of it."""
    own = set(_CACHE_ENTRIES) if reserved.get(root) == "data.cache_dir" else set()
    if _is_output(root, entries, reserved):
        own |= {path.name for path in vars(RunPaths(root)).values() if isinstance(path, Path) and path != root}
        own |= {"class_images", "wandb", "results.csv"}
    # A photo may have this name too, but not in a folder that `sample` has made.
    return own | {"grid.png"} if _SAMPLE_FOLDER.fullmatch(root.name) else own


def _is_output(folder: Path, entries: Collection[str], reserved: Reserved) -> bool:
    return (
        reserved.get(folder) == "output_dir"
        or any(mark in entries for mark in _MARKS)
        or ("grid.png" in entries and bool(_SAMPLE_FOLDER.fullmatch(folder.name)))
        or ("config.yaml" in entries and _is_run_config(folder / "config.yaml"))
    )


def _is_run_config(file: Path) -> bool:
    if not (os.access(file, os.R_OK) and file.is_file()):
        return False
    with file.open("rb") as opened:
        return opened.read(len(CONFIG_HEADER)) == CONFIG_HEADER.encode()
