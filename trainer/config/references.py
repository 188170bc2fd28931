"""A config as it is written down: with `${oc.env:NAME}` for what came from the environment, and with no credential.

A checkpoint also has a digest of each value that it leaves out, less its credentials. So a resume can tell that the
value has changed, and `export` takes from the environment only what the checkpoint's author had too.
"""

import functools
import hashlib
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.resolvers import oc

from trainer import redaction
from trainer.checkpoint.upgrade import released_target
from trainer.config.schema import Config, Reference, type_at
from trainer.fields import flatten, from_plain
from trainer.redaction import HIDDEN, map_leaves, map_text, mask_credentials, mask_urls, reference_to, replace_all
from trainer.storage.urls import one_spelling

_DEFAULT = re.compile(r"\$\{oc\.env:\s*(\w+)\s*,\s*['\"]?([^{}'\"]+)['\"]?\s*\}")
_ENTRY = re.compile(r"(?:^[+-]*|[{,]\s*)['\"]?([\w.-]+)['\"]?\s*[:=]\s*['\"]?(?=([^\s,{}\[\]'\"]+))")

OmegaConf.register_new_resolver(redaction.SEAL, redaction.sealed_value, replace=True)
# `checkpoint.dir` is tidied after it is read.
_SPELLINGS = (str, one_spelling, lambda text: str(Path(os.path.expanduser(text))))  # noqa: PTH111 (it never raises)


def is_credential(key: str, value: object) -> bool:
    """Only a key that the schema leaves free can name one: a model may well be called `secret`."""
    return redaction.is_credential_at(key, value, _is_free)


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
            if is_credential(leaf, default) or redaction.is_credential_variable(variable, default):
                redaction.remember(default, is_credential=True)
        text = _DEFAULT.sub(r"\2", text)
        if is_credential(leaf, value):
            redaction.remember(text, is_credential=True)
        for credential in redaction.credentials_in(text):
            redaction.remember(credential, is_credential=True)
        for part in redaction.unplain_parts(text):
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
        elif default and redaction.is_credential_variable(name, str(default[0])):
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
        not is_credential(leaf, item) and (not isinstance(item, str) or item in choices or redaction.is_number(item))
        for leaf, item in leaves(key, value)
    )


def reference_of(key: str, value: Any, variables: list[str], in_plain_sight: Collection[str] = ()) -> Reference:
    """Also keeps the values of those variables out of messages."""
    reference = Reference(variables)
    for name in () if is_harmless(key, value) else variables:
        given = os.environ[name]
        by_key = any(is_credential(leaf, item) and given in str(item) for leaf, item in leaves(key, value))
        by_place = any(given in found for found in redaction.credentials_in(str(value)))
        if is_secret := by_key or by_place or redaction.is_credential_variable(name, given):
            reference.credentials.append(name)
        if is_secret or not (name in in_plain_sight or redaction.is_number(given)):
            redaction.remember(given, name, is_credential=is_secret)
    return reference


def _entries(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, dict[str, Any], str]]:
    """The key of each value, the mapping that holds it, and its name there."""
    for name, value in section.items():
        if isinstance(value, dict):
            yield from _entries(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", section, name


def plain_values(config: Config) -> dict[str, Any]:
    plain = asdict(config)
    del plain["references"]
    return plain


def _mask_by_key(key: str, value: Any) -> Any:
    return map_leaves(key, value, lambda leaf, item: HIDDEN if is_credential(leaf, item) else item)


def without_credentials(key: str, value: Any) -> Any:
    return redaction.without_credentials(key, value, is_credential)


def _comparable(key: str, value: Any, reference: Reference) -> Any:
    """Also without the credentials that are too short to be known wherever they stand."""
    own = {os.environ.get(name, ""): HIDDEN for name in reference.credentials}
    return without_credentials(key, map_text(value, lambda text: replace_all(text, own)))


def _digest(key: str, comparable: Any) -> str:
    if key.endswith("._target_") and isinstance(comparable, str):  # a class that has moved has two names
        comparable = released_target(comparable)
    return _slow_digest(key, json.dumps(comparable, default=str))


@functools.cache
def _slow_digest(salt: str, text: str) -> str:
    """The value may be a password under a name that does not say so."""
    return hashlib.scrypt(text.encode(), salt=f"fsdp-trainer {salt}".encode(), n=2**14, r=8, p=1, dklen=16).hex()


def _shown(key: str, value: Any, reference: Reference | None) -> Any:
    def mask(text: str) -> str:
        return mask_urls(mask_credentials(text))

    values = {name: os.environ.get(name, "") for name in reference.variables} if reference else {}
    if not values or value is None:
        return map_text(_mask_by_key(key, value), mask)
    whole = reference_to(list(values)[-1])
    if is_harmless(key, value) and not isinstance(value, str):
        return whole if any(_reads_as(given, value) for given in values.values()) else value
    texts = [item for _, item in leaves(key, value) if isinstance(item, str)]
    references = {}
    for name, given in values.items():
        spellings = [spell(given) for spell in _SPELLINGS] if given else []
        found = next((spelling for spelling in spellings if any(spelling in text for text in texts)), None)
        if found is None:  # a resolver has made something else of it
            masked = _mask_by_key(key, value)
            return map_text(masked, lambda text: text if text == HIDDEN else whole)
        references[found] = reference_to(name)
    referring = map_text(value, lambda text: replace_all(text, references))
    return map_text(_mask_by_key(key, referring) if isinstance(value, list) else referring, mask)


def _reads_as(given: str, value: Any) -> bool:
    """A learning rate that only follows from a mode in the environment does not."""
    try:
        return float(given) == value
    except ValueError:
        return given.replace(" ", "").lower() == str(value).replace(" ", "").lower()


def _references(config: Config) -> dict[str, Reference]:
    """With the keys that have taken their text from another since, as an EMA does from its source."""
    values = flatten(plain_values(config))
    texts = {str(values[key]): own for key, own in config.references.items() if not is_harmless(key, values.get(key))}
    copies = {key: texts[str(value)] for key, value in values.items() if ".lora." in key and str(value) in texts}
    return copies | config.references


def shown(config: Config) -> dict[str, Any]:
    """For people and trackers."""
    plain, references = plain_values(config), _references(config)
    for key, section, name in _entries(plain):
        section[name] = _shown(key, section[name], references.get(key))
    return plain


def as_yaml(config: Config) -> str:
    return yaml.safe_dump(shown(config), sort_keys=False, allow_unicode=True)


def stored(config: Config) -> Config:
    """For a checkpoint."""
    plain, known, references = plain_values(config), _references(config), {}
    for key, section, name in _entries(plain):
        value, reference = section[name], known.get(key, Reference())
        if reference.variables and is_harmless(key, value):
            references[key] = reference
        elif (written := _shown(key, value, reference)) is not value and written != value:  # a NaN is not itself
            section[name] = written
            references[key] = replace(reference, digest=_digest(key, _comparable(key, value, reference)))
    return replace(from_plain(Config, plain), references=references)


def aligned(saved: Config, current: Config) -> Config:
    """A checkpoint's config, with this run's values for those that it left out and that have not changed."""
    plain = plain_values(saved)
    remember_secrets("", plain)  # earlier releases wrote them down
    now = flatten(plain_values(current))
    for key, section, name in _entries(plain):
        before = saved.references.get(key)
        if not (before and before.digest and key in now):
            continue
        if _digest(key, _comparable(key, now[key], current.references.get(key, before))) == before.digest:
            section[name] = now[key]
        elif isinstance(section[name], str) and section[name] != HIDDEN:
            section[name] += " as it was then"
    return from_plain(Config, plain)


class Recovered(NamedTuple):
    public: Any
    """Exactly what the digest was made of, so a checkpoint's author learns nothing from it."""
    whole: Any
    """With the credentials that the environment has now."""


def recovered(key: str, written: Any, reference: Reference) -> Recovered | None:
    """A value that was left out. None if the environment does not have it any more."""

    def filled(spell: Any, withheld: Collection[str]) -> Any:
        known = [name for name in reference.variables if name in os.environ and name not in withheld]
        values = {reference_to(name): HIDDEN for name in reference.credentials}
        values |= {reference_to(name): spell(os.environ[name]) for name in known}
        return map_text(written, lambda text: replace_all(text, values))

    for spell in _SPELLINGS:
        comparable = without_credentials(key, filled(spell, reference.credentials))
        if _digest(key, comparable) == reference.digest:
            return Recovered(comparable, filled(spell, ()))
    return None


@dataclass
class Restored:
    config: Config
    lost: dict[str, Any]
    """What is written for each key whose value cannot be had."""
    without_credential: list[str]


def restored(saved: Config, *, trusted: bool) -> Restored:
    """For a command that has only the checkpoint."""
    plain, references, lost, without_credential = plain_values(saved), {}, {}, []
    for key, section, name in _entries(plain):
        written, reference = section[name], saved.references.get(key, Reference())
        if not reference.digest:
            continue
        if not (found := recovered(key, written, reference)):
            lost[key] = written
            continue
        value = found.whole if trusted and HIDDEN not in str(found.whole) else found.public
        if value != found.whole or HIDDEN in str(value):
            without_credential.append(key)
        if value == found.whole or trusted:  # otherwise what is then hidden would tell of variables that it only names
            read = [each for each in reference.variables if reference_to(each) in str(written) and each in os.environ]
            references[key] = reference_of(key, value, [each for each in read if os.environ[each] in str(value)])
        section[name] = value if value != HIDDEN else "" if key.startswith("task.") else None  # a task's has a type
    remember_secrets("", plain)
    return Restored(replace(from_plain(Config, plain), references=references), lost, without_credential)
