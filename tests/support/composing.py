"""Spares Hydra from reading and merging the same files for every run, which takes as long as a toy run."""

import functools
import pickle
from pathlib import Path

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from trainer.config import compose
from trainer.config.compose import SCHEME
from trainer.patching import replaced

CONF = Path(__file__).parents[1] / "conf"
_OWN_SEARCH_PATH = f"hydra.searchpath={[f'{SCHEME}://{CONF.resolve()}']}"
_compose_afresh = compose._compose


@functools.cache
def _parsed(argument):
    return OverridesParser.create().parse_override(argument)


@functools.cache
def _merged_files(*choices):
    return pickle.dumps(_compose_afresh(list(choices)))


def _chooses_file(argument):
    override = _parsed(argument)
    is_group = compose.is_group(override.key_or_group, [CONF]) and not isinstance(override.value(), dict)
    return is_group or override.package is not None or argument == _OWN_SEARCH_PATH


def _compose_from_cache(arguments):
    """Hydra still applies the values. Mistakes, sweeps and a test's own folders take the whole way."""
    try:
        if not any(_parsed(argument).is_sweep_override() for argument in arguments):
            choices = [argument for argument in arguments if _chooses_file(argument)]
            values = [_parsed(argument) for argument in arguments if argument not in choices]
            if not any(value.is_hydra_override() for value in values):
                config = pickle.loads(_merged_files(*choices))
                ConfigLoaderImpl._apply_overrides_to_config(values, config)
                return config
    except HydraException:
        pass
    return _compose_afresh(arguments)


def cached_files():
    return replaced(compose, "_compose", _compose_from_cache)
