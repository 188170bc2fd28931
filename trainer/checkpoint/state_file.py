"""`state.json`, which holds what is not a tensor in a checkpoint, and says which format it has."""

import json
from importlib import metadata
from pathlib import Path
from typing import Any

from trainer import __version__
from trainer.errors import InputError
from trainer.storage.folders import Folder, folder_at

FORMAT = 1
STATE_FILE = "state.json"


def library_versions() -> dict[str, str]:
    versions = {"fsdp-trainer": __version__}
    for library in ("torch", "torch-xla", "diffusers", "transformers", "peft"):
        try:
            versions[library] = metadata.version(library)
        except metadata.PackageNotFoundError:
            continue
    return versions


def read_state_file(checkpoint: Folder | Path) -> dict[str, Any]:
    plain = json.loads(folder_at(checkpoint).read(STATE_FILE))
    if plain["format"] > FORMAT:
        raise InputError(f"{checkpoint} has format {plain['format']}; this version reads up to {FORMAT}. Upgrade it.")
    return plain
