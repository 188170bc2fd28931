"""Parameter groups: one for each combination of settings that `models.<name>.parts` gives, and for Muon."""

import copy
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from trainer.config.optimizer_rules import learning_rate
from trainer.config.schema import Config
from trainer.models.parts import part_of
from trainer.optim.local_step import LR_RATIO, Group
from trainer.optim.muon import HIDDEN
from trainer.sharding.modules import paths_by_parameter

_ENDS_OF_A_MODEL = {"conv_in", "conv_out", "lm_head", "head", "classifier"}
_PARAMETRISED = re.compile(r"parametrizations\.(\w+)\.original\d*$")  # where spectral and weight norm keep a weight


def settings_by_path(config: Config, name: str, model: nn.Module) -> dict[str, Group]:
    """For each trained parameter, the settings in which it differs from its model."""
    parts, optimizer = config.models[name].parts, config.optimizer_for(name)
    settings: dict[str, Group] = {}
    is_muon = optimizer.name == "muon" and not optimizer._target_
    for parameter, paths in paths_by_parameter(model).items():
        if parameter.requires_grad:
            part, own = part_of(parts, *paths, *(path.replace(".base_layer.", ".") for path in paths)), {}
            if part.lr is not None:
                own["lr"] = learning_rate(config, name, part.lr)
            if part.weight_decay is not None:
                own["weight_decay"] = part.weight_decay
            if is_muon and is_hidden_matrix(model, parameter, paths):
                own[HIDDEN] = True
            settings |= dict.fromkeys(paths, own)
    return settings


def is_hidden_matrix(model: nn.Module, parameter: nn.Parameter, paths: list[str]) -> bool:
    """Muon's authors leave embeddings, the first and the last layer, gains and biases to AdamW."""
    if parameter.ndim < 2 or 1 in (len(parameter), math.prod(parameter.shape[1:])):
        return False
    head = getattr(model, "get_output_embeddings", lambda: None)()
    for path in paths:
        *modules, leaf = _PARAMETRISED.sub(r"\1", path).split(".")
        owners = [model.get_submodule(".".join(modules[:depth])) for depth in range(len(modules) + 1)]
        is_table = isinstance(owners[-1], nn.Embedding | nn.EmbeddingBag) or "embed" in path.lower()
        is_end = head in owners or modules[:1] == ["proj_out"] or not _ENDS_OF_A_MODEL.isdisjoint(modules)
        is_linear_map = ("weight" in leaf or "proj" in leaf) and not type(owners[-1]).__name__.endswith("Norm")
        if is_table or is_end or not is_linear_map:
            return False
    return True


def grouped(parameters: Iterable[torch.Tensor], settings: Mapping[torch.Tensor, Group]) -> list[Group]:
    groups: dict[Any, Group] = {}
    for parameter in parameters:
        own = settings.get(parameter, {})
        groups.setdefault(frozenset(own.items()), {"params": [], **own})["params"].append(parameter)
    return list(groups.values())


def split_groups(optimizer: torch.optim.Optimizer, settings: Mapping[torch.Tensor, Group], lr: float) -> None:
    """For an optimizer that makes its own groups. A part's rate scales the rate of the group that it is in."""
    pieces = []
    for group in optimizer.param_groups:
        inherited = {key: value for key, value in group.items() if key != "params"}
        for part in grouped(group["params"], settings) or [{"params": []}]:
            scaled = {"lr": group["lr"] * part["lr"] / lr} if "lr" in part else {}
            pieces.append(copy.deepcopy(inherited) | part | scaled)
    optimizer.param_groups[:] = pieces


def record_ratios(optimizer: torch.optim.Optimizer, lr: float) -> None:
    """The schedule then scales each group's own rate."""
    for group in optimizer.param_groups:
        if group.get("lr") is not None:
            group[LR_RATIO] = float(group["lr"]) / lr
