"""Finds out, as a config is read, which of its values are secret or come from the environment."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.resolvers import oc

from trainer import credentials, redaction
from trainer.config.schema import Reference, type_at

_DEFAULT = re.compile(r"\$\{oc\.env:\s*(\w+)\s*,\s*['\"]?([^{}'\"]+)['\"]?\s*\}")
_ENTRY = re.compile(r"(?:^[+-]*|[{,]\s*)['\"]?([\w.-]+)['\"]?\s*[:=]\s*['\"]?(?=([^\s,{}\[\]'\"]+))")

OmegaConf.register_new_resolver(redaction.SEAL, redaction.sealed_value, replace=True)


def is_credential(key: str, value: object) -> bool:
    """Only a key that the schema leaves free can name one: a model may well be called `secret`."""
    return credentials.is_credential_at(key, value, _is_free)


def _is_free(parts: list[str]) -> bool:
    return type_at(parts[0]) is None or type_at(".".join(parts)) is Any


def leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The items of a list have the list's key."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from leaves(f"{key}.{name}".lstrip("."), item)
    elif isinstance(value, list):
        for item in value:
            yield from leaves(key, item)
    else:
        yield key, value


def remember_secrets(key: str, tree: Any) -> None:
    """Of values that may still hold interpolations."""
    for leaf, value in leaves(key, tree):
        text = str(value)
        for variable, default in _DEFAULT.findall(text):
            if is_credential(leaf, default) or credentials.is_credential_variable(variable, default):
                redaction.remember(default, is_credential=True)
        text = _DEFAULT.sub(r"\2", text)
        if is_credential(leaf, value):
            redaction.remember(text, is_credential=True)
        for credential in credentials.credentials_in(text):
            redaction.remember(credential, is_credential=True)
        for part in credentials.unplain_parts(text):
            redaction.remember(part, is_credential=False)


def remember_typed_secrets(argument: str) -> None:
    """Before it is parsed, since the message about a malformed argument repeats it."""
    for name, value in _ENTRY.findall(argument):
        if is_credential(name, value):
            redaction.remember(value, is_credential=False)


@contextmanager
def watching_environment() -> Iterator[list[str]]:
    """Lists the variables that `oc.env` reads. An error may quote any of their values."""
    read: list[str] = []

    def env(name: str, *default: Any) -> str | None:
        if name in os.environ:
            read.append(name)
        elif default and credentials.is_credential_variable(name, str(default[0])):
            redaction.remember(str(default[0]), is_credential=True)
        return oc.env(name, *default)

    OmegaConf.register_new_resolver("oc.env", env, replace=True)
    try:
        yield read
    except Exception:
        for name in read:
            redaction.remember(os.environ[name], name, is_credential=False)
        raise
    finally:
        OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)


def resolve(config: DictConfig) -> tuple[Any, dict[str, Reference]]:
    """The plain values, and by key the variables that each came from, through however many other keys."""
    with watching_environment() as read:
        plain: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        found = dict(_variables_by_key(config, "", read, [])) if read else {}
    # The run folder's name is on the disk for all to see, and the messages that give it are meant to be copied.
    in_plain_sight = found.get("output_dir", ([], None))[0]
    references = {key: reference_of(key, value, names, in_plain_sight) for key, (names, value) in found.items()}
    remember_secrets("", plain)
    return plain, references


def _variables_by_key(
    section: Mapping[Any, Any], prefix: str, read: list[str], inherited: list[str]
) -> Iterator[tuple[str, tuple[list[str], Any]]]:
    for name in section:
        start = len(read)
        value = section[name]
        if OmegaConf.is_list(value):
            value = OmegaConf.to_container(value, resolve=True)
        variables = [variable for variable in dict.fromkeys([*inherited, *read[start:]]) if os.environ[variable]]
        if isinstance(value, Mapping):
            yield from _variables_by_key(value, f"{prefix}{name}.", read, variables)
        elif variables:
            yield f"{prefix}{name}", (variables, value)


def is_harmless(key: str, value: Any) -> bool:
    """A number, a switch or one of a key's own choices, which a checkpoint cannot be read without."""
    section, _, name = key.rpartition(".")
    field = getattr(type_at(section), "__dataclass_fields__", {}).get(name)
    choices = ("auto", "", *(field.metadata.get("choices", ()) if field else ()))
    return all(
        not is_credential(leaf, item) and (not isinstance(item, str) or item in choices or credentials.is_number(item))
        for leaf, item in leaves(key, value)
    )


def reference_of(key: str, value: Any, variables: list[str], in_plain_sight: Collection[str] = ()) -> Reference:
    """Also keeps the values of those variables out of messages."""
    reference = Reference(variables)
    for name in () if is_harmless(key, value) else variables:
        given = os.environ[name]
        by_key = any(is_credential(leaf, item) and given in str(item) for leaf, item in leaves(key, value))
        by_place = any(given in found for found in credentials.credentials_in(str(value)))
        if is_secret := by_key or by_place or credentials.is_credential_variable(name, given):
            reference.credentials.append(name)
        if is_secret or not (name in in_plain_sight or credentials.is_number(given)):
            redaction.remember(given, name, is_credential=is_secret)
    return reference
