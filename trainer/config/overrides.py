"""Turns `key=value` arguments, as a shell user types them, into Hydra's override grammar."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, is_dataclass
from typing import Any, get_origin

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.config.references import remember_typed_secrets
from trainer.config.schema import Config, type_at
from trainer.errors import InputError
from trainer.fields import checked
from trainer.settings import OptimizerConfig, ScheduleConfig
from trainer.storage.urls import check_url_setting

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
        return str(parse_value(value).value()) if _QUOTED.fullmatch(value) else value

    @property
    def mappings(self) -> list[dict[Any, Any]]:
        """The value if it is a `{key: value}`, or those of a sweep's choices that are."""
        if "{" not in (self.value or ""):
            return []
        return [choice for choice in self.choices if isinstance(choice, dict)]

    @property
    def choices(self) -> list[Any]:
        """The value, or each value of a sweep that lists them."""
        with contextlib.suppress(HydraException):
            parsed = parse_value(self.value)
            if not parsed.is_sweep_override():
                return [parsed.value()]
            if parsed.is_choice_sweep():
                return [parse_value(text).value() for text in parsed.sweep_string_iterator()]
        return []

    def leaves(self) -> list["Override"]:
        """What a mapping for a section comes to: `train={steps: 3}` is `train.steps=3`."""
        if not (is_section(type_at(self.key)) and (mappings := self.mappings)):
            return [self]
        pairs = (pair for mapping in mappings for pair in _leaves(self.key, mapping))
        return [Override(self.prefix, key, _written(value)) for key, value in pairs]

    def check(self) -> None:
        """Of a leaf, before Hydra, which would take 7 for true. What a reference gives is checked once it is known."""
        if self.value is None or self.prefix == "~" or "${" in self.value:
            return
        if is_section(type_at(self.key)):
            raise not_a_mapping(self.key, self.text)
        with contextlib.suppress(HydraException):
            checked_setting(self.key, parse_value(self.value).value())

    def __str__(self) -> str:
        return f"{self.prefix}{self.key}" + ("" if self.value is None else f"={self.value}")


def parse_value(value: str | None) -> Any:
    """As Hydra's grammar reads it."""
    return OverridesParser.create().parse_override(f"key={value}")


def keys_of(overrides: Iterable[Override]) -> list[str]:
    return [leaf.key for override in overrides for leaf in override.leaves()]


def checked_setting(key: str, value: Any) -> Any:
    section, _, name = key.rpartition(".")
    kind = type_at(section) if section else Config
    if get_origin(kind) is dict:  # whose field has the rules
        return checked_setting(section, {name: value})[name]
    return checked(section, {name: value}, kind)[name] if is_dataclass(kind) else value


def is_section(kind: Any) -> bool:
    return is_dataclass(kind) or get_origin(kind) is dict


def not_a_mapping(key: str, value: str) -> InputError:
    return InputError(f"{key}={value} is not valid. Write '{key}={{name: value, ...}}', or {key}.name=value.")


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and is_section(type_at(key)):
        for name, item in value.items():
            yield from _leaves(f"{key}.{name}", item)
    else:
        yield key, value


def is_setting(word: str) -> bool:
    """Tells `seed=3` and the misspelt `sample.stesp=3` from a prompt such as `E=mc2 on a blackboard`."""
    key, equals, _ = word.partition("=")
    return bool(equals) and " " not in key and (type_at(key.split(".")[0]) is not None or " " not in word)


def parse(argument: str, *, sweep: bool = False) -> Override:
    remember_typed_secrets(argument)
    match = _ARGUMENT.fullmatch(argument)
    if not match or argument.startswith("-") or (match[3] is None and match[1] != "~"):
        raise InputError(f"'{argument}' is not a key=value setting. Quote values that hold spaces; see --help.")
    prefix, key, value = match.groups()
    check_url_setting(key, value)  # before any message can repeat it
    kind = type_at(key)
    if value is None or key.startswith("hydra"):
        return Override(prefix, key, value)
    if kind in (OptimizerConfig, ScheduleConfig) and not value.startswith("{"):
        key, kind = f"{key}.name", str
    if sweep and _SWEEP_FUNCTION.fullmatch(value):
        return Override(prefix, key, value)
    choices = _split(value) if sweep else [value]
    return Override(prefix, key, ",".join(_in_grammar(key, choice, kind) for choice in choices))


def _in_grammar(key: str, value: str, kind: Any) -> str:
    if value == "null":
        return value
    if kind in (str, str | None):
        return quote(value)
    if kind in (list[str], list[str] | None):
        # `[a, b]` is a list; `[draft] a cat [v2]` is one piece of text.
        is_list = value.startswith("[") and _end_of_group(value, 0) == len(value)
        items = [item.strip() for item in _split(value[1:-1])] if is_list else [value]
        return "[" + ",".join(quote(item) for item in items if item) + "]"
    if _is_plain(value):
        return value
    return _from_yaml(key, value) if is_section(kind) and value.startswith("{") else quote(value)


def _is_plain(value: str) -> bool:
    try:
        return not parse_value(value).is_sweep_override()
    except HydraException:
        return False


def _from_yaml(key: str, mapping: str) -> str:
    """Hydra's grammar lacks much that YAML and JSON have, such as quoted keys and bare text like `café (1)`."""
    with contextlib.suppress(yaml.YAMLError, OmegaConfBaseException):
        written = _written(OmegaConf.to_container(OmegaConf.create(mapping)))
        # To YAML, `{a}` is `{a: null}`.
        if written.count(":null") <= mapping.count("null") and _is_plain(written):
            return written
    raise not_a_mapping(key, mapping)


def _written(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{_written(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_written, value)) + "]"
    if isinstance(value, str):
        value = QuotedString(value, Quote.single)
    return value.with_quotes() if isinstance(value, QuotedString) else "null" if value is None else str(value)


def quote(text: str) -> str:
    return text if _QUOTED.fullmatch(text) else QuotedString(text, Quote.single).with_quotes()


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
