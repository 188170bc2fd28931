"""Which entries of a model can be state, the rule that combines each, and what a run says about them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from torch import Tensor, nn

from trainer.errors import InputError, RunError, some_of, suggest
from trainer.settings import StateConfig
from trainer.sharding.modules import EXTRA_STATE, can_be_called, covers, is_inside, matches, outermost, own_attributes
from trainer.sharding.whole_batch import is_batch_norm
from trainer.torch_internals import tree_leaves

UNDECLARED, GATHER, BATCH_NORM, SAME, LOCAL = "undeclared", "gather", "batch norm", "same", "local"
REDUCTIONS = ("sum", "mean", "max", "min")
TASK = "<task>"
"""Stands where a model's name would."""
_LIBRARIES = ("torch", "transformers", "diffusers", "peft", "timm", "torchvision", "trainer")


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def entries_of(model: str, names: Collection[str]) -> list[str]:
    return [name.partition(".")[2] for name in names if name.partition(".")[0] == model]


def has_extra_state(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state


def is_of_library(module: nn.Module) -> bool:
    """Such a class saves all its state but a few flags. Its other attributes are settings and caches."""
    return type(module).__module__.partition(".")[0] in _LIBRARIES


def is_plain_value(value: Any) -> bool:
    """A tensor with a gradient is an activation."""
    return all(_is_plain_leaf(leaf) for leaf in tree_leaves(value))


def _is_plain_leaf(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind in "biuf"
    return leaf is None or type(leaf) in (bool, int, float) or (type(leaf) is Tensor and not leaf.requires_grad)


def watched_attributes(module: nn.Module) -> list[str]:
    """Before the first pass. What happens inside a list or a dict cannot be seen."""
    own = own_attributes(module)
    if is_of_library(module):
        return [name for name, value in own.items() if type(value) is bool]
    return [name for name, value in own.items() if _is_plain_leaf(value)]


def _candidates(model: nn.Module) -> Iterator[str]:
    yield from (name for name, _ in model.named_parameters())
    for path, module in model.named_modules():
        own = [*module._buffers, *watched_attributes(module), *[EXTRA_STATE] * has_extra_state(module)]
        yield from (joined(path, name) for name in own)


def _is_power_iteration(module: nn.Module, name: str) -> bool:
    """Spectral norm's vectors, in either of torch's forms. They follow the weights, and not the data."""
    stem, _, vector = name.rpartition("_")
    return vector in ("u", "v") and (type(module).__name__ == "_SpectralNorm" or hasattr(module, f"{stem}_orig"))


def gathered_modules(name: str, model: nn.Module, config: StateConfig) -> tuple[str, ...]:
    paths = [path for path, module in model.named_modules() if can_be_called(module) or not path]
    for pattern in config.gather:
        if not any(covers(pattern, path) for path in paths):
            raise InputError(f"models.{name}.state.gather: '{pattern}' matches no module. {suggest(pattern, paths)}")
    return outermost([path for path in paths if any(covers(pattern, path) for pattern in config.gather)])


def default_rule(entry: str, gathered: Collection[str]) -> str:
    return GATHER if any(not path or is_inside(entry, path) for path in gathered) else UNDECLARED


def state_rules(
    name: str,
    model: nn.Module,
    config: StateConfig,
    found: Collection[str],
    gathered: Collection[str],
    *,
    trained: bool,
) -> dict[str, str]:
    """By entry of the model: those that torch is known to change, those `found` changing, and the declared ones."""
    rules = {entry: default_rule(entry, gathered) for entry in found}
    for path, module in model.named_modules():
        if has_extra_state(module):
            rules[joined(path, EXTRA_STATE)] = default_rule(joined(path, EXTRA_STATE), gathered)
        for leaf, buffer in module._buffers.items():
            if buffer is not None and (trained or joined(path, leaf) in found):
                if is_batch_norm(module) and leaf in ("running_mean", "running_var", "num_batches_tracked"):
                    rules[joined(path, leaf)] = BATCH_NORM
                elif _is_power_iteration(module, leaf):
                    rules[joined(path, leaf)] = SAME
    return rules | _declared(name, model, config)


def _declared(name: str, model: nn.Module, config: StateConfig) -> dict[str, str]:
    patterns = [(rule, pattern) for rule, own in asdict(config).items() if rule != GATHER for pattern in own]
    candidates = list(_candidates(model)) if patterns else []
    declared: dict[str, str] = {}
    for rule, pattern in patterns:
        key = f"models.{name}.state.{rule}"
        if not (entries := [entry for entry in candidates if matches(pattern, entry)]):
            raise InputError(f"{key}: '{pattern}' matches no tensor or attribute. {suggest(pattern, candidates)}")
        for entry in entries:
            if declared.setdefault(entry, rule) != rule:
                raise InputError(f"{key}: {entry} is also in models.{name}.state.{declared[entry]}.")
            if rule == LOCAL and entry in dict(model.named_parameters()):
                raise InputError(f"{key}: {entry} is a parameter, which all ranks share. Make it a buffer.")
    return declared


def shown(names: Sequence[str]) -> str:
    return some_of([name.replace(f"{TASK}.", "the task's ") for name in names], 3)


class StateFound(Exception):
    """On every rank: the last step was computed without knowing that it changes these, and must be run again."""

    def __init__(self, known: Sequence[str], new: Sequence[str]) -> None:
        super().__init__(
            f"note: A forward pass changes {shown(new)}. To keep track of that, the run starts again by itself, from "
            "its last checkpoint or its beginning."
        )
        self.new, self.names = new, [*known, *new]


class Disagreement(RunError):
    """All ranks raise it at the same step."""


def _advice(names: Sequence[str], rules: Mapping[str, str]) -> str:
    first_entries: dict[str, str] = {}
    for name in names:
        first_entries.setdefault(*name.split(".", 1))
    gathered = {name.partition(".")[0] for name in names if rules.get(name) == GATHER}
    lines = []
    if models := [model for model in first_entries if model != TASK and model not in gathered]:
        settings = " ".join(f"'models.{model}.state.gather=[*]'" for model in models)
        lines.append(
            f"For the result of one process, set {settings}, which calls a model on the rows of all ranks. It is "
            "cheaper to name there only the modules that change it."
        )
    for model in sorted(gathered):
        lines.append(f"models.{model}.state.gather must name a module whose own call changes it.")
    lines.append("What the loss itself changes, it can compute from models.total or models.gather.")
    model, entry = next(iter(first_entries.items()))
    key = f"the task's state_rules = {{'{entry}': RULE}}" if model == TASK else f"models.{model}.state.RULE=[{entry}]"
    lines.append(
        f"Or declare {key}, where RULE is sum for a count, mean for a running mean, max, min, same if it does not "
        "depend on the rows, or local if each rank should keep its own."
    )
    return "".join(f"\n{line}" for line in lines)


def disagreement(names: Sequence[str], rules: Mapping[str, str]) -> Disagreement:
    rule = rules.get(names[0])
    among = "ranks or micro-batches" if rule == SAME else "ranks"
    problem = f"A forward pass leaves other values in {shown(names)} on different {among}."
    return Disagreement(problem + _advice(names, rules))


def may_count_rows(names: Sequence[str]) -> RunError:
    problem = f"{shown(names)} grew by a multiple of one rank's rows, so it may be counting only those."
    return RunError(problem + _advice(names, {}))


def meets_padding(names: Sequence[str]) -> RunError:
    return RunError(f"XLA pads this short batch, and {shown(names)} would count the padding." + _advice(names, {}))
