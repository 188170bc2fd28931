"""Reads this project's YAML files for Hydra, which finds `# @package` only at the very top of a plain UTF-8 file."""

import codecs
import io
import itertools
import re
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigResult
from omegaconf import MISSING, OmegaConf

from trainer.config.overrides import checked_setting, is_section
from trainer.config.references import remember_secrets
from trainer.config.schema import type_at
from trainer.errors import InputError
from trainer.redaction import map_leaves, seal

SCHEME = "trainer"
_GLOBAL_GROUPS = ("experiment", "demo")  # the config has no sections of these names for their keys to go in
_PREAMBLE_LINE = re.compile(r"\s*(%.*|(---)?\s*(#.*)?)")
_PACKAGE_LINE = re.compile(r"\s*(?:---)?\s*#\s*@package\s+(\S+).*")


class YamlFiles(FileConfigSource):
    @staticmethod
    def scheme() -> str:
        return SCHEME

    def load_config(self, config_path: str) -> ConfigResult:
        name = Path(self._normalize_file_name(config_path))
        file = Path(self.path, name)
        stream = io.StringIO(text := _read(file), newline=None)
        stream.name = str(file)  # for YAML's error messages
        is_global = str(name.parent) in _GLOBAL_GROUPS
        if is_global and not _holds_keys(stream):
            raise InputError(f"{file} must hold `key: value` lines.")
        stream.seek(0)
        package = _declared_package(text) or ("_global_" if is_global else None)
        config = OmegaConf.load(stream)
        if package == "_global_" and isinstance(settings := OmegaConf.to_container(config), dict):
            _refuse_misread_values(file, settings)
        return ConfigResult(self.provider, self.full_path(), _sealed(config), {"package": package})


def _refuse_misread_values(file: Path, settings: dict[Any, Any], prefix: str = "") -> None:
    """To YAML, `no` is false and `2024.10` is 2024.1, which OmegaConf would turn into other text. It takes 7 for true,
    and names no key where a mapping meets something else.

    Other values are checked at the end, since the command line may replace them.
    """
    for name, value in settings.items():
        key = f"{prefix}{name}"
        kind = type_at(key)
        if kind in (None, Any) or value in (None, MISSING) or (isinstance(value, str) and "${" in value):
            continue
        items = {type(item) for item in (value if isinstance(value, list) else [value])}
        if is_section(kind) and isinstance(value, dict):
            _refuse_misread_values(file, value, f"{key}.")
        elif items & {bool, float} and kind in (str, str | None, list[str], list[str] | None):
            raise InputError(f"{key} in {file} takes text, and YAML reads it as {value}. Put it in quotes.")
        elif is_section(kind) or isinstance(value, dict) or (int in items and kind in (bool, bool | None)):
            checked_setting(key, value)


def _sealed(loaded: Any) -> Any:
    """In a sweep, Hydra and its launchers write down the config that they are given."""
    plain: Any = OmegaConf.to_container(loaded)
    remember_secrets("", plain)
    sealed = map_leaves("", plain, _sealed_value)
    if sealed == plain or not isinstance(plain, dict):
        return loaded
    return OmegaConf.create(sealed | {key: plain[key] for key in plain.keys() & {"defaults"}})


def _sealed_value(key: str, value: Any) -> Any:
    sealed = seal(str(value), only_typed=True)
    if sealed == str(value):
        return value
    return sealed if isinstance(value, str) else f"${{oc.decode:{sealed}}}"


def _read(file: Path) -> str:
    try:
        content = file.read_bytes()
        return content.decode("utf-16" if content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8. Save it in that encoding.") from None


def _holds_keys(stream: io.StringIO) -> bool:
    root = yaml.compose(stream, yaml.SafeLoader)
    return root is None or isinstance(root, yaml.MappingNode) or root.tag.endswith(":null")


def _declared_package(text: str) -> str | None:
    for line in itertools.takewhile(_PREAMBLE_LINE.fullmatch, text.splitlines()):
        if match := _PACKAGE_LINE.fullmatch(line):
            return match[1]
    return None
