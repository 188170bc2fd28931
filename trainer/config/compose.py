"""Composes the config with Hydra, and rewords Hydra's errors so that they name the key and the fix."""

import codecs
import difflib
import functools
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.checkpoint.upgrade import upgrade_targets
from trainer.config.checks import check_config
from trainer.config.optimizer_rules import adapt_default_lr, check_options
from trainer.config.overrides import Override, checked_setting, is_section, parse_value
from trainer.config.references import remember_secrets, resolve
from trainer.config.schema import Config, Reference, type_at
from trainer.data.settings import SourceConfig
from trainer.errors import InputError, nearest, suggest
from trainer.fields import BadValue, checked, flatten, from_plain
from trainer.models.settings import ModelConfig, PartConfig
from trainer.redaction import map_leaves, seal

SCHEME = "trainer"
_GLOBAL_GROUPS = ("experiment", "demo")  # the config has no sections of these names for their keys to go in
_PREAMBLE_LINE = re.compile(r"\s*(%.*|(---)?\s*(#.*)?)")
_PACKAGE_LINE = re.compile(r"\s*(?:---)?\s*#\s*@package\s+(\S+).*")
_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries conf/ inside the package; a checkout has it beside the package.
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
GROUP_KEYS = {"backend": "backend.name", "precision": "precision.compute"}

ConfigStore.instance().store(name="schema", node=Config)
ConfigStore.instance().store(group="blank", name="model", node=ModelConfig)
ConfigStore.instance().store(group="blank", name="source", node=SourceConfig)
ConfigStore.instance().store(group="blank", name="part", node=PartConfig)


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


def _by_mode(mode: str, whole: float, lora: float, *, _parent_: Any) -> float:
    """${by_mode:${.mode},1e-5,1e-4}: adapters need a higher learning rate than whole models."""
    parts = _parent_.parts.values() if "parts" in _parent_ else ()
    return lora if mode == "lora" or (mode == "frozen" and any(part.mode == "lora" for part in parts)) else whole


OmegaConf.register_new_resolver("by_mode", _by_mode, replace=True)
OmegaConf.register_new_resolver("default_lr", float, replace=True)
_DEFAULT_RATES = ("${by_mode:", "${default_lr:")  # which no user has chosen for their optimizer


class _OwnFolder(SearchPathPlugin):
    """Has `YamlFiles` read conf/ too, where a checkout's user adds experiments. Other Hydra programs are left alone."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if any(element.path == str(CONF_DIR) for element in search_path.get_path()):
            search_path.prepend(SCHEME, f"{SCHEME}://{CONF_DIR}")


def choices(group: str, config_dirs: Sequence[Path] = ()) -> list[str]:
    return sorted({f.stem for root in (CONF_DIR, *config_dirs) for f in (root / group).glob("[!_]*.yaml")})


def hydra_arguments(
    overrides: Sequence[Override], config_dirs: Sequence[Path] = (), *, implied: bool = True
) -> list[str]:
    """Checks every key against the composed config, and returns what to hand to Hydra, with what the keys imply."""
    for folder in config_dirs:
        if not folder.is_dir():
            raise InputError(f"--config-dir: {folder} is not a folder.")
    groups = [_as_group_choice(o, config_dirs) for o in overrides if _chooses_file(o, config_dirs)]
    # A sweep hands each job the blanks that `_new_entries` gave it.
    values = [o for o in overrides if not (_chooses_file(o, config_dirs) or o.key.startswith("blank@"))]
    for leaf in (leaf for o in values if not o.is_sweep for leaf in o.leaves()):
        leaf.check()
    if not any(o.key == "experiment" for o in groups):
        near = [f"'{o.key}' is not a key. " for o in values if difflib.get_close_matches(o.key, ["experiment"])]
        experiments = ", ".join(choices("experiment", config_dirs))
        raise InputError(f"{''.join(near)}Choose an experiment with +experiment=NAME: {experiments}. See --help.")
    search = [f"hydra.searchpath={[f'{SCHEME}://{d.resolve()}' for d in config_dirs]}"] if config_dirs else []
    # A sweep over a group is checked against its first choice; each job is composed again on its own.
    first_choices = [str(o).split(",")[0] for o in groups if "(" not in str(o)]
    known = cast(dict[str, Any], OmegaConf.to_container(_compose([*search, *first_choices])))
    group_names = [group.name for group in CONF_DIR.iterdir() if choices(group.name) and group.name != "demo"]
    values = _with_new_models_known(values, known)
    values = [_as_setting(o, [*flatten(known), *group_names], list(known["models"])) for o in values]
    leaves = [leaf for o in values for leaf in o.leaves()]
    # An experiment comes after these groups in Hydra's order, and must not beat the command line.
    chosen = [f"{GROUP_KEYS[o.key]}={o.value}" for o in groups if o.key in GROUP_KEYS and not o.is_sweep]
    defaults = [*chosen, *_length_defaults(leaves), *_data_defaults(leaves, known)] if implied else []
    return [*search, *map(str, groups), *_new_entries(leaves, known), *defaults, *map(str, values)]


def peek(overrides: Sequence[Override], config_dirs: Sequence[Path] = ()) -> DictConfig:
    """The unchecked config of a sweep, with the first choice of each swept group and none of its swept values."""
    firsts = [replace(o, value=str(o.value).split(",")[0]) if _chooses_file(o, config_dirs) else o for o in overrides]
    return _compose(hydra_arguments([o for o in firsts if not o.is_sweep], config_dirs))


def compose(overrides: Sequence[Override], config_dirs: Sequence[Path] = ()) -> Config:
    composed = _compose(hydra_arguments(overrides, config_dirs))
    with reworded_errors():
        plain, references = resolve(composed)
    written = flatten(cast(dict[str, Any], OmegaConf.to_container(composed)))
    try:
        config: Config = from_plain(Config, checked("", upgrade_targets(plain), Config))
    except BadValue as error:
        if "${" in str(written.get(error.key)):  # the user may have set only the key that the bad one refers to
            raise InputError(f"{error} It comes from {written[error.key]}.") from None
        raise
    for folder in config.import_paths:
        if not Path(folder).exists():
            raise InputError(f"import_paths: {folder} does not exist.")
    config.references = references
    config.import_paths = [str(Path(folder).resolve()) for folder in [*map(str, config_dirs), *config.import_paths]]
    for model in config.models.values():
        model.settle_mode()
    for name in config.trained_models:
        check_options(config, name)
        if str(written.get(f"models.{name}.lr")).startswith(_DEFAULT_RATES):
            adapt_default_lr(config, name)
    check_config(config)
    return config


def override_saved(config: Config, overrides: Sequence[Override], allowed: Sequence[str]) -> Config:
    """Changes the config of a saved run. Only keys that match a pattern in `allowed` can have any effect."""
    plain = asdict(config)
    valid = [key for key in flatten(plain) if any(fnmatch(key, pattern) for pattern in allowed)]
    for override in overrides:
        key = GROUP_KEYS.get(override.key, override.key)
        if key not in valid:
            raise InputError(f"This command does not take '{override.key}'. {suggest(key, valid)}")
        replace(override, key=key).check()
        with reworded_errors():
            typed = parse_value(override.value).value()
            values, references = resolve(OmegaConf.create({key: typed}))
        *parents, leaf = key.split(".")
        section = functools.reduce(dict.__getitem__, parents, plain)
        section[leaf] = checked_setting(key, values[key])
        plain["references"][key] = asdict(references.get(key, Reference()))
    changed: Config = from_plain(Config, upgrade_targets(plain))
    check_config(changed)
    return changed


def _compose(arguments: list[str]) -> DictConfig:
    for plugin in (YamlFiles, _OwnFolder):
        Plugins.instance().register(plugin)
    # Hydra allows one instance a process, and a sweep or the calling program may have it.
    running, GlobalHydra.instance().hydra = GlobalHydra.instance().hydra, None
    try:
        with reworded_errors(), hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3"):
            return hydra.compose("config", arguments)
    finally:
        GlobalHydra.instance().hydra = running


def is_group(key: str, config_dirs: Sequence[Path]) -> bool:
    return "/" in key or bool(choices(key, config_dirs))


def _chooses_file(override: Override, config_dirs: Sequence[Path]) -> bool:
    """`task`, `pipeline`, `precision` and `backend` are groups, and also sections that take a mapping."""
    return is_group(override.key, config_dirs) and not (override.mappings and type_at(override.key))


def _as_group_choice(override: Override, config_dirs: Sequence[Path]) -> Override:
    valid = choices(override.key, config_dirs)
    if "/" in override.key or override.value is None:
        return override
    for choice in [] if "(" in override.value else override.value.split(","):
        if choice not in valid:
            for file in (root / override.key / f"{choice}.yml" for root in (CONF_DIR, *config_dirs)):
                if file.is_file():
                    raise InputError(f"Rename {file} to end in .yaml, which is all that Hydra reads.")
            raise InputError(f"{override.key}={choice} does not exist. {suggest(choice, valid)}")
    # Hydra refuses `+` for a group that is in the defaults list, where `experiment` must be for a demo to follow it.
    is_in_defaults = override.key in ("backend", "precision", "pipeline", "experiment")
    return replace(override, prefix="") if is_in_defaults else override


def _as_setting(override: Override, known_keys: list[str], models: list[str]) -> Override:
    key = override.key
    if key.startswith("hydra.") or override.prefix == "~":
        return override
    if override.mappings and is_section(type_at(key)):
        for leaf in override.leaves():
            _as_setting(replace(leaf, prefix="+") if leaf.key.startswith("task.") else leaf, known_keys, models)
        return replace(override, prefix="++")  # or Hydra would refuse the keys that a free-form section lacks
    parts = key.split(".")
    if parts[0] == "models" and len(parts) > 1 and parts[1] not in models:
        if override.prefix and type_at(key):  # a new model
            return replace(override, prefix="++")
        if override.prefix:
            raise InputError(f"Unknown key '{key}'. {suggest(parts[2], ModelConfig.__dataclass_fields__)}")
        raise InputError(f"{key}: there is no model '{parts[1]}'. {suggest(parts[1], models)}")
    # The task checks its own options, so `+` may add one that its YAML file leaves out.
    is_free_form = type_at(key) is Any and (bool(override.prefix) or bool({"args", "processor_args"} & {*parts}))
    is_free_form |= (key.startswith("data.sources") or parts[2:3] == ["parts"]) and type_at(key) is not None
    if not is_free_form and not any(known == key or known.startswith(f"{key}.") for known in known_keys):
        if parts[0] == "task":
            same_task = [known for known in known_keys if known.startswith("task.")]
            guess = f"Did you mean '{match}'? " if (match := nearest(key, same_task)) else ""
            raise InputError(f"Unknown key '{key}'. {guess}If it is a field of the task, write +{key}=VALUE.")
        same_leaf = [known for known in known_keys if known.endswith(f".{parts[-1]}")]
        section = key.rpartition(".")[0]  # it may be a source or a model that is new, and so has no known keys
        beside = [f"{section}.{name}" for name in getattr(type_at(section), "__dataclass_fields__", ())]
        as_part = ".".join([*parts[:2], "parts", *parts[3:]])
        same_leaf = [as_part] if parts[0] == "models" and len(parts) == 5 and type_at(as_part) else same_leaf
        match = nearest(key, same_leaf) or nearest(key, [*known_keys, *beside]) or next(iter(same_leaf), None)
        raise InputError(f"Unknown key '{key}'. " + (f"Did you mean '{match}'?" if match else "See --help."))
    return replace(override, prefix="++" if is_free_form or override.mappings else "")


def _with_new_models_known(values: Sequence[Override], known: dict[str, Any]) -> list[Override]:
    """Once `+` has added a model, its other keys need none."""

    def model_of(override: Override) -> str | None:
        return override.key.split(".")[1] if override.key.startswith("models.") else None

    added = {model_of(o) for o in values if o.prefix.startswith("+")} - {None, *known["models"]}
    return [replace(o, prefix="+") if not o.prefix and model_of(o) in added else o for o in values]


def _length_defaults(values: Sequence[Override]) -> list[str]:
    """Whichever of steps and epochs the command line sets replaces the other."""
    lengths = {"train.steps", "train.epochs"}
    given = {o.key for o in values if o.value != "null"} & lengths
    if given == lengths:
        raise InputError("Set train.steps or train.epochs, not both.")
    return [f"{key}=null" for key in lengths - given] if given else []


def _new_entries(values: Sequence[Override], known: dict[str, Any]) -> list[str]:
    """A model, part or source that only the command line names needs a typed node for its keys to go in."""
    sections = {"models": ("model", known["models"]), "data.sources": ("source", known["data"]["sources"])}
    for model in dict.fromkeys(o.key.split(".")[1] for o in values if o.key.startswith("models.")):
        sections[f"models.{model}.parts"] = "part", known["models"].get(model, {}).get("parts", {})
    return [
        f"+blank@{section}.{name}={kind}"
        for section, (kind, present) in sections.items()
        for name in dict.fromkeys(
            o.key[len(section) + 1 :].split(".")[0] for o in values if o.key.startswith(f"{section}.")
        )
        if name not in present
    ]


def _data_defaults(values: Sequence[Override], known: dict[str, Any]) -> list[str]:
    """The user's own sources replace the demo's data."""
    has_sources = any(o.key.startswith("data.sources") for o in values)
    return ["data.path=null"] if has_sources and str(known["data"]["path"]).startswith("shapes:") else []


@contextmanager
def reworded_errors() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        raise InputError(str(error).split("Config search path")[0].strip()) from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        cause = error if isinstance(error, OmegaConfBaseException) else error.__cause__ or error.__context__
        if not isinstance(cause, OmegaConfBaseException):
            raise InputError(str(error)) from None
        reason = str(cause).splitlines()[0]
        key = cause.full_key or re.sub(r"Error merging override \+*|=.*", "", str(error).splitlines()[0])
        fields = getattr(cause.object_type, "__dataclass_fields__", {})
        hint = f". {suggest(str(cause.key), fields)}" if fields and cause.key not in fields else ""
        raise InputError(f"{key}: {reason}{hint}") from None
