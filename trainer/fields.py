"""Holds a value to its declared type and limits, whether the command line, a file or the environment gave it.

Rules are a field's metadata, or the mapping in an `Annotated`. Those of a list or a mapping apply to its items.

    least, above, most, below   limits of a number
    choices                     the valid words
    kind                        the type, where OmegaConf cannot hold the real one
    blank                       text may be empty
    unlimited                   a number may be infinite
    fewest                      items of a list; 1 unless the default is an empty list
"""

import contextlib
import functools
import operator
import pkgutil
import sys
from collections.abc import Iterable, Mapping
from dataclasses import Field, field, fields, is_dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from trainer.errors import InputError, suggest

AUTO = "auto"
Auto = Literal["auto"]
"""A field that takes it is typed `Any`, with its real type as a rule, since OmegaConf cannot merge a union."""
Rules = Mapping[str, Any]
Count = Annotated[int, {"least": 1}]
Positive = Annotated[float, {"above": 0}]
NotNegative = Annotated[float, {"least": 0}]

_LIMITS = {
    "least": (operator.ge, "at least"),
    "above": (operator.gt, "above"),
    "most": (operator.le, "at most"),
    "below": (operator.lt, "below"),
}
_LARGEST = {int: 2**63 - 1, float: 3.4e38}  # what int64 and fp32 hold
_SWITCH_WORDS = {
    **dict.fromkeys(("true", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "no", "n", "off", "0"), False),
}
_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", NoneType: "null"}
T = TypeVar("T")


def one_of(default: str | None, *choices: str) -> Any:
    return field(default=default, metadata={"choices": choices})


def bounded(default: float | None, **limits: float) -> Any:
    """A number with any of the limits `least`, `above`, `most` and `below`."""
    return field(default=default, metadata=limits)


def ruled(default: Any, **rules: Any) -> Any:
    """A field with any of the rules of `trainer.fields`. A callable `default` makes the default."""
    if callable(default):
        return field(default_factory=default, metadata=rules)
    return field(default=default, metadata=rules)


class BadValue(InputError):
    def __init__(self, message: str, key: str) -> None:
        super().__init__(message)
        self.key = key


def checked(key: str, value: Any, kind: Any, rules: Rules | None = None) -> Any:
    """Returns the value, with text read as the number or the switch that `kind` asks for."""
    if get_origin(kind) is Annotated:
        return checked(key, value, *get_args(kind))
    rules = rules or {}
    for option in _options(kind):
        with contextlib.suppress(ValueError):
            return _read(key, value, option, rules)
    if "choices" in rules:
        raise BadValue(f"{key}={_shown(value)} is not valid. {suggest(str(value), map(str, rules['choices']))}", key)
    wanted = ", or ".join(_described(option, rules) for option in _options(kind))
    raise BadValue(f"{key}={_shown(value)} is not valid: it must be {wanted}.", key)


def _options(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def _read(key: str, value: Any, kind: Any, rules: Rules) -> Any:
    """Raises ValueError if the value is not of this kind, and BadValue if something inside it is wrong."""
    origin, inner = get_origin(kind), get_args(kind)
    if is_dataclass(kind):
        _require(isinstance(value, dict))
        declared, prefix = _declared(cast(Any, kind)), f"{key}." if key else ""
        return value | {n: checked(prefix + n, item, *declared[n]) for n, item in value.items() if n in declared}
    if origin is dict:
        _require(isinstance(value, dict))
        return {name: checked(f"{key}.{name}", item, inner[1], rules) for name, item in value.items()}
    if origin is list:
        _require(isinstance(value, list) and len(value) >= rules.get("fewest", 1))
        return [checked(f"{key}[{place}]", item, inner[0], rules) for place, item in enumerate(value)]
    if origin is tuple:
        _require(isinstance(value, list | tuple) and len(value) == len(inner))
        return [checked(f"{key}[{place}]", item, inner[place], rules) for place, item in enumerate(value)]
    if origin is Literal or kind is NoneType:
        _require(value in (inner or [None]))
        return value
    value = _read_scalar(value, kind, rules)
    _require("choices" not in rules or value in (None, *rules["choices"]))
    return value


def _read_scalar(value: Any, kind: Any, rules: Rules) -> Any:
    if kind is bool:
        is_number = value in (1, "1") and value is not True and "below" in rules  # as in `ema=1`
        _require(str(value).lower() in _SWITCH_WORDS and not is_number)
        return _SWITCH_WORDS[str(value).lower()]
    if kind is str:
        # A fraction has lost its spelling by now: 2024.10 would name another folder.
        _require(type(value) in (str, int) and (rules.get("blank") or str(value).strip()))
    if kind in (int, float):
        _require(type(value) in (str, int, kind))
        value = kind(str(value))
        _require(abs(value) <= _LARGEST[kind] or rules.get("unlimited"))
    if type(value) in (int, float):
        _require(all(holds(value, rules[limit]) for limit, (holds, _) in _LIMITS.items() if limit in rules))
    return value


def _require(holds: object) -> None:
    if not holds:
        raise ValueError


@functools.cache
def _declared(section: Any) -> dict[str, tuple[Any, Rules]]:
    hints = get_type_hints(section, include_extras=True)
    is_ours = section.__module__.startswith("trainer.")
    return {each.name: _declaration(each, hints[each.name], is_ours=is_ours) for each in fields(section)}


def _declaration(field: Field[Any], hint: Any, *, is_ours: bool) -> tuple[Any, Rules]:
    if is_ours:
        return field.metadata.get("kind", hint), {"fewest": int(field.default_factory is not list), **field.metadata}
    # A user's class may mean something by empty text, an empty list or infinity. OmegaConf checks its other types.
    parts = get_args(hint)[1:] if get_origin(hint) is dict else _options(hint)
    is_known = parts and all(part in (bool, int, float, NoneType) or is_dataclass(part) for part in parts)
    return hint if is_known else Any, {"unlimited": _LIMITS.keys().isdisjoint(field.metadata), **field.metadata}


def _described(kind: Any, rules: Rules) -> str:
    origin, inner = get_origin(kind), get_args(kind)
    if origin is Literal:
        return " or ".join(map(str, inner))
    if origin is tuple:
        return f"a list of {len(inner)} numbers"
    if origin is list:
        return "a list that is not empty" if rules.get("fewest", 1) else "a list"
    if origin is dict or is_dataclass(kind):
        return "a mapping, such as {name: value}"
    if kind is str and not rules.get("blank"):
        return "text that is not empty"
    limits = " and ".join(f"{words} {rules[limit]}" for limit, (_, words) in _LIMITS.items() if limit in rules)
    name = _NAMES.get(kind, "a value")
    return f"{name} that is {limits}" if limits and kind not in (bool, NoneType) else name


def _shown(value: Any) -> str:
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def from_plain(kind: Any, value: Any) -> Any:
    """The inverse of `dataclasses.asdict`. Keys that an older version did not write take their defaults."""
    if isinstance(kind, type) and is_dataclass(kind):
        hints = get_type_hints(kind)
        return kind(**{f.name: from_plain(hints[f.name], value[f.name]) for f in fields(kind) if f.name in value})
    if get_origin(kind) is dict:
        return {key: from_plain(get_args(kind)[1], item) for key, item in value.items()}
    return value


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def allow_imports(folders: Iterable[str]) -> None:
    sys.path += [folder for folder in folders if folder not in sys.path]


def find(key: str, target: str) -> Any:
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        is_in_script = target.startswith("__main__.")
        advice = ". Only the script itself can import from __main__: move it to a module." * is_in_script
        raise InputError(f"{key}={target} cannot be imported: {error}{advice}") from None


def find_class(key: str, target: str, base: type[T]) -> type[T]:
    found = find(key, target)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"{key}={target} is not a subclass of {base.__name__}.")
    return found
