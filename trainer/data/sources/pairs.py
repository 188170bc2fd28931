"""Preference pairs: a chosen and a rejected image for one caption."""

from collections.abc import Mapping
from typing import Any

from trainer.data.records import Listing, Record
from trainer.errors import InputError

HAS_LABEL = "has_label"
"""Pick-a-Pic keeps the pairs that nobody judged."""


def chosen_first(row: Mapping[str, Any], label: str | None, where: str, listing: Listing) -> slice | None:
    """The order of a row's images, or None if neither won. `label` is the column that says whether the first did."""
    if not label:
        return slice(None)
    if str(row.get(HAS_LABEL)).lower() in ("false", "0"):
        listing.left_out["pair(s) with no label"].append(where)
        return None
    written = str(row.get(label)).strip().lower()
    try:
        share = float({"true": "1", "false": "0"}.get(written, written))
    except ValueError:
        share = -1.0
    if share not in (0, 0.5, 1):
        raise InputError(
            f"{where}: {label} is {row.get(label)!r}. It must be 1 if the first image is preferred, 0 if the second "
            "is, or 0.5 for a tie."
        )
    if share == 0.5:
        listing.left_out["tied pair(s)"].append(where)
        return None
    return slice(None, None, 1 if share else -1)


def leave_out_twins(listing: Listing) -> None:
    """A pair of one image twice has no gradient."""
    listing.left_out["pair(s) of one image twice"] += [record.name for record in listing.records if _is_twin(record)]
    listing.records = [record for record in listing.records if not _is_twin(record)]


def _is_twin(record: Record) -> bool:
    return record.facts[0].digest == record.facts[1].digest
