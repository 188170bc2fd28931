"""Reads this project's YAML files for Hydra, which finds `# @package` only at the very top of a plain UTF-8 file."""

import codecs
import io
import itertools
import re
from pathlib import Path

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from trainer.errors import InputError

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
        return ConfigResult(self.provider, self.full_path(), OmegaConf.load(stream), {"package": package})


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
