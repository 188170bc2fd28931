"""Turns `key=value` arguments, as a shell user types them, into Hydra's override grammar."""

import contextlib
import re
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from trainer.config.schema import OptimizerConfig, ScheduleConfig, type_at
from trainer.errors import InputError

_ARGUMENT = re.compile(r"(\+\+|\+|~|)([\w./@-]+)(?:=(.*))?", re.DOTALL)
_SWEEP_FUNCTION = re.compile(r"(choice|range|interval|glob|tag|sort|shuffle|int|float)\(.*\)")
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)
_CLOSING = {"[": "]", "(": ")", "{": "}"}


@dataclass(frozen=True)
class Override:
    prefix: str
    key: str
    value: str | None

    @property
    def is_sweep(self) -> bool:
        with contextlib.suppress(HydraException):
            return OverridesParser.create().parse_override(str(self)).is_sweep_override()
        return False

    @property
    def text(self) -> str:
        """The value without its quotes."""
        value = self.value or ""
        return (
            str(OverridesParser.create().parse_override(f"key={value}").value()) if _QUOTED.fullmatch(value) else value
        )

    def __str__(self) -> str:
        return f"{self.prefix}{self.key}" + ("" if self.value is None else f"={self.value}")


def is_setting(word: str) -> bool:
    """Tells `seed=3` and the misspelt `sample.stesp=3` from a prompt such as `E=mc2 on a blackboard`."""
    key, equals, _ = word.partition("=")
    return bool(equals) and " " not in key and (type_at(key.split(".")[0]) is not None or " " not in word)


def parse(argument: str, *, sweep: bool = False) -> Override:
    match = _ARGUMENT.fullmatch(argument)
    if not match or argument.startswith("-") or (match[3] is None and match[1] != "~"):
        raise InputError(f"'{argument}' is not a key=value setting. Quote values that hold spaces; see --help.")
    prefix, key, value = match.groups()
    kind = type_at(key)
    if value is None or key.startswith("hydra"):
        return Override(prefix, key, value)
    if kind in (OptimizerConfig, ScheduleConfig) and not value.startswith("{"):
        key, kind = f"{key}.name", str
    if sweep and _SWEEP_FUNCTION.fullmatch(value):
        return Override(prefix, key, value)
    choices = _split(value) if sweep else [value]
    return Override(prefix, key, ",".join(_in_grammar(choice, kind) for choice in choices))


def _in_grammar(value: str, kind: Any) -> str:
    if value == "null":
        return value
    if kind in (str, str | None):
        return quote(value)
    if kind in (list[str], list[str] | None):
        items = [item.strip() for item in _split(value[1:-1])] if _is_list(value) else [value]
        return "[" + ",".join(quote(item) for item in items if item) + "]"
    try:
        is_plain = not OverridesParser.create().parse_override(f"key={value}").is_sweep_override()
    except HydraException:
        is_plain = False
    return value if is_plain else quote(value)


def quote(text: str) -> str:
    return text if _QUOTED.fullmatch(text) else QuotedString(text, Quote.single).with_quotes()


def _is_list(value: str) -> bool:
    """`[a, b]` is a list; `[draft] a cat [v2]` is one piece of text."""
    return value.startswith("[") and _end_of_group(value, 0) == len(value)


def _end_of_group(text: str, start: int) -> int | None:
    """Where the bracket or quote that opens at `start` ends, or None if nothing opens or it never closes."""
    # A quote only opens at the start of an item, so that apostrophes stay text.
    if text[:start].rstrip()[-1:] in ("", ",", "[") and (quoted := _QUOTED.match(text, start)):
        return quoted.end()
    if text[start] not in _CLOSING:
        return None
    index = start + 1
    while index < len(text) and text[index] != _CLOSING[text[start]]:
        inner_end = _end_of_group(text, index)
        if inner_end is None and text[index] in _CLOSING:
            return None
        index = inner_end or index + 1
    return index + 1 if index < len(text) else None


def _split(text: str) -> list[str]:
    """Splits at the commas that are outside brackets and quotes."""
    pieces, start, index = [], 0, 0
    while index < len(text):
        if text[index] == ",":
            pieces.append(text[start:index])
            start = index + 1
        index = _end_of_group(text, index) or index + 1
    return [*pieces, text[start:]]
