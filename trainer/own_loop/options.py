"""The arguments of `trainer.shard` as the core's settings, and the core's messages in terms of those arguments."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from trainer.errors import InputError, RunError, suggest
from trainer.fields import checked, from_plain
from trainer.settings import ModelSharding, StateConfig
from trainer.sharding.precision import outside_the_loss
from trainer.sharding.state_rules import StateFound

_WRAP_ARGUMENTS = {"policy": "wrap_policy", "classes": "wrap_classes", "min_params": "min_params"}
_MODEL_KEY = re.compile(r"'?models\.(\w+)\.(?:(wrap|state)\.)?(\w+)(?:=(\[.*?\]|\w+)'?)?")
_PHRASES = {
    "models.total or models.gather": "sharded.mean or sharded.gather",
    "backend.stall_seconds": "stall_seconds",
    "fsdp.group_size": "group_size",
    "To keep its weights whole, set": "If the loop calls another method than forward, name it in methods=. Else set",
    "The traceback is in train.log. It ends with": "The error was",
}


def by_model(argument: str, value: Any, models: Collection[str]) -> dict[str, Any]:
    """From one value for all models, or a mapping, which leaves the others at their default."""
    if not isinstance(value, Mapping):
        return dict.fromkeys(models, value)
    for name in value.keys() - models:
        raise InputError(f"{argument} names '{name}', which is no model. {suggest(str(name), models)}")
    return dict(value)


def sharding_of(name: str, arguments: Mapping[str, Mapping[str, Any]]) -> ModelSharding:
    """`arguments` has the result of `by_model` for each."""
    own = {argument: values[name] for argument, values in arguments.items() if values.get(name) is not None}
    if "wrap_classes" in own:
        own["wrap_classes"] = [getattr(kind, "__name__", kind) for kind in as_list(own["wrap_classes"])]
    if isinstance(own.get("state"), Mapping):
        rules = [rule.name for rule in fields(StateConfig)]
        for rule in own["state"].keys() - rules:
            raise InputError(f"state has the rule '{rule}' for {name}. {suggest(str(rule), rules)}")
        own["state"] = {rule: as_list(patterns) for rule, patterns in own["state"].items()}
    own["wrap"] = {key: own.pop(argument) for key, argument in _WRAP_ARGUMENTS.items() if argument in own}
    if own.get("strategy") == "auto":
        raise InputError("strategy='auto' needs the command line. Choose from: full, grad_op, hybrid, replicate.")
    return from_plain(ModelSharding, checked(f"models.{name}", own, ModelSharding))


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | set) else [value]


@contextmanager
def called_by_the_user() -> Iterator[None]:
    """Around each way into the core."""
    try:
        with outside_the_loss():
            yield
    except StateFound as found:
        written: dict[str, list[str]] = {}
        for model, _, entry in (name.partition(".") for name in found.new):
            written.setdefault(model, []).append(entry)
        raise RunError(
            f"A forward pass has changed {', '.join(found.new)}, which must be known before the models are sharded. "
            f"Give trainer.shard written={json.dumps(written)}."
        ) from None
    except RunError as error:
        in_own_words(error)
        raise


def in_own_words(error: BaseException) -> BaseException:
    """`models.unet.offload=false` becomes `offload={"unet": False}`."""
    if isinstance(error, RunError):
        text = _MODEL_KEY.sub(_as_argument, error.args[0])
        for key, argument in _PHRASES.items():
            text = text.replace(key, argument)
        error.args = (text,)
    return error


def _as_argument(match: re.Match[str]) -> str:
    model, section, key, text = match.groups()
    if text is None:
        value = "..."
    elif text.startswith("["):
        value = json.dumps(text[1:-1].split(","))
    else:
        value = text.title() if text in ("true", "false") else text if text.isdigit() else json.dumps(text)
    if section == "state":
        return f'state={{"{model}": {{"{key}": {value}}}}}'
    return f'{_WRAP_ARGUMENTS[key] if section else key}={{"{model}": {value}}}'
