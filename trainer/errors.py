"""Errors that are shown as one message with no traceback, and the exit statuses."""

import difflib
from collections.abc import Iterable, Sequence

EXIT_FAILURE = 1
EXIT_BAD_INPUT = 2
EXIT_UNFINISHED = 75  # EX_TEMPFAIL: schedulers read it as "run this again"
EXIT_ABORTED = 130
SAME_CALLS = (
    "Every rank must call the same models in the same order and use the same parameters, whatever its batch holds."
)


class RunError(Exception):
    """A failure whose message says everything that the user needs."""

    exit_status = EXIT_FAILURE


class InputError(RunError):
    """The config or an input file is wrong."""

    exit_status = EXIT_BAD_INPUT


def nearest(word: str, valid: Iterable[str]) -> str | None:
    matches = difflib.get_close_matches(word, list(valid), n=1, cutoff=0.4)
    return matches[0] if matches else None


def suggest(word: str, valid: Iterable[str]) -> str:
    """The end of a message about a wrong choice."""
    choices = sorted(valid)
    match = nearest(word, choices)
    return (f"Did you mean '{match}'? " if match else "") + f"Choose from: {', '.join(choices)}."


def some_of(items: Sequence[object], shown: int = 5) -> str:
    listed = ", ".join(str(item) for item in items[:shown])
    return listed if len(items) <= shown else f"{listed} and {len(items) - shown} more"
