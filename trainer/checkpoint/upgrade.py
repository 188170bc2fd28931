"""Brings what older releases stored into today's form, so that no other code has to know of them.

It works on plain JSON values, and changes no file. When a class that a `_target_` can name moves, add it to `_MOVED`.
"""

import re
from typing import Any

_MOVED = {
    "trainer.pipelines": "trainer.families",
    "trainer.pipelines.listed.ListedModels": "trainer.families.base.Pipeline",
}
"""From a package, module or class as a release named it, to its name today. The longest match counts."""

RENAMED_LEFTOVER = re.compile(r"step-\d{8,}\.(partial|pruned.*)")
"""Version 0.2 and earlier wrote and deleted a checkpoint under these names, and a kill could leave one behind."""


def _renamed(target: str, names: dict[str, str]) -> str:
    dotted = target.replace(":", ".")
    matches = [name for name in names if f"{dotted}.".startswith(f"{name}.")]
    if not matches:
        return target
    longest = max(matches, key=len)
    return names[longest] + target[len(longest) :]


def released_target(target: str) -> str:
    """The name that a class had before it moved. Cache keys hold this one, so that a move empties no cache."""
    return _renamed(target, {new: old for old, new in _MOVED.items()})


def upgrade_targets(value: Any) -> Any:
    """A config or a part of one, with today's name in every `_target_`."""
    if not isinstance(value, dict):
        return value
    upgraded = {key: upgrade_targets(item) for key, item in value.items()}
    if isinstance(value.get("_target_"), str):
        upgraded["_target_"] = _renamed(value["_target_"], _MOVED)
    return upgraded


def converted_folder(source: str) -> str | None:
    """The diffusers pipeline that a single file was turned into, if a base came from there."""
    match = re.match(r"(.*/converted/[0-9a-f]{32})/", source)
    return match[1] if match else None


def upgrade_state(state: dict[str, Any]) -> dict[str, Any]:
    """The `state.json` of a run of the command line."""
    identity = upgrade_targets(state["identity"])

    # What a run did before there was a key for it. It keeps its pixels, its order and its fingerprint.
    data = identity["config"]["data"]
    for key, value in {"reduced_decoding": False, "check": "start", "shuffle": "global", "version": 1}.items():
        if data.get(key) is None:
            data[key] = value

    # A single file was converted to a folder in the cache, with configs that had been saved anew. Its weights count.
    if any(converted_folder(base["source"]) for base in identity["bases"].values()):
        identity["base_configs"] = None

    # Version 0.1 counted only updates, and took them as the place in the schedule.
    progress = state["progress"]
    from_updates = {model: min(count, progress["step"]) for model, count in progress["updates"].items()}
    progress = progress | {"schedule_steps": from_updates | progress.get("schedule_steps", {})}
    return state | {"identity": identity, "progress": progress}


def upgrade_export_marker(marker: dict[str, Any], checkpoint_digest: str) -> dict[str, Any]:
    """Version 0.1 did not name the checkpoint, so its export counts as made from the one of its step."""
    return {"checkpoint": checkpoint_digest} | marker
