"""Errors that are shown as one message with no traceback, and the exit statuses."""

import difflib
import re
from collections.abc import Iterable, Sequence

from trainer.redaction import redact

EXIT_FAILURE = 1
EXIT_BAD_INPUT = 2
EXIT_UNFINISHED = 75  # EX_TEMPFAIL: schedulers read it as "run this again"
EXIT_RESTART = 76
EXIT_ABORTED = 130
TRUST_CODE = "checkpoint.trust_code=true"
SAME_CALLS = (
    "Every rank must call the same models in the same order and use the same parameters, whatever its batch holds. "
    "For a model that does not, set models.<name>.find_unused_parameters=true."
)
# Control characters but for tab and newline, the marks that reorder text, and the bytes of an undecodable file name.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Captions and file names come from anywhere, and a terminal would obey the escape sequences in them.

    Every message and line of the log passes here, so this is also where they lose their secrets.
    """
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], redact(text))


class RunError(Exception):
    """A failure whose message says everything that the user needs."""

    exit_status = EXIT_FAILURE

    def __str__(self) -> str:
        return printable(super().__str__())


class InputError(RunError):
    """The config or an input file is wrong."""

    exit_status = EXIT_BAD_INPUT


class Restart(RunError):
    """Our own launcher starts the ranks again."""

    exit_status = EXIT_RESTART


def no_effect(key: str, reason: str) -> str:
    """The warning for a setting that changes nothing. It is no error, so that a sweep may vary what switches it off."""
    return f"{key} has no effect: {reason}."


def nearest(word: str, valid: Iterable[str]) -> str | None:
    matches = difflib.get_close_matches(word, list(valid), n=1, cutoff=0.4)
    return matches[0] if matches else None


def suggest(word: str, valid: Iterable[str]) -> str:
    """The end of a message about a wrong choice."""
    choices = sorted(valid)
    match = nearest(word, choices)
    return (f"Did you mean '{match}'? " if match else "") + f"Choose from: {', '.join(choices)}."


def some_of(items: Sequence[object], shown: int = 5, *, total: int | None = None) -> str:
    """With `total`, the items are only the first few."""
    total = len(items) if total is None else total
    listed = ", ".join(str(item).replace("\n", "\\n") for item in items[:shown])
    return listed if total <= shown else f"{listed} and {total - shown} more"
