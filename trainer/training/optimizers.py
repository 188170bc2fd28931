"""One optimizer for each trained model: a named preset, or any class or function of the user's."""

import copy
import math
import pkgutil
import re
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from trainer.config.optimizer_rules import FSDP1_PRESETS, PRESET_OPTIONS, learning_rate
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.fields import find
from trainer.models.spec import part_of
from trainer.optim import probe
from trainer.optim.ema import has_modes
from trainer.optim.muon import HIDDEN
from trainer.optim.schedules import Schedule, TorchSchedule, follows_metric
from trainer.optim.updater import LR_RATIO, Group
from trainer.sharding.engine import Engine
from trainer.sharding.modules import paths_by_parameter
from trainer.sharding.plan import ModelPlan

_ENDS_OF_A_MODEL = {"conv_in", "conv_out", "lm_head", "head", "classifier"}
_PARAMETRISED = re.compile(r"parametrizations\.(\w+)\.original\d*$")  # where spectral and weight norm keep a weight
PRESETS = {
    "adamw": "torch.optim:AdamW",
    "adam": "torch.optim:Adam",
    "sgd": "torch.optim:SGD",
    "adafactor": "trainer.optim.adafactor:Adafactor",
    "prodigy": "trainer.optim.prodigy:Prodigy",
    "muon": "trainer.optim.muon:Muon",
    "schedule_free": "trainer.optim.schedule_free:ScheduleFree",
    "adamw8bit": "trainer.optim.adamw8bit:AdamW8bit",
}
_PACKAGES = {"schedule_free": "schedulefree", "adamw8bit": "torchao"}
_PRESET_BY_WORD = {
    "adafactor": "adafactor",
    "prodigy": "prodigy",
    "muon": "muon",
    "schedulefree": "schedule_free",
    "8bit": "adamw8bit",
}
# Wrappers such as schedulefree's have these without being subclasses of Optimizer.
_INTERFACE = ("param_groups", "state", "step", "state_dict", "load_state_dict")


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


def make_schedule(
    config: Config, model: str, optimizer: torch.optim.Optimizer, total_steps: int, watched: Sequence[float] = ()
) -> Schedule:
    options, lr = config.schedule_for(model), learning_rate(config, model)
    if not options._target_:
        return Schedule(options, lr, total_steps)
    if follows_metric(options):
        if not config.validation.every:
            raise InputError(f"schedule._target_={options._target_} steps at each validation. Set validation.every.")
        mode = "max" if config.validation.maximises else "min"
        if options.args.get("mode", mode) != mode:
            raise InputError(f"schedule.args.mode must be {mode}, the goal of {config.validation.key}. Leave it out.")
        options = replace(options, args=options.args | {"mode": mode})
    return TorchSchedule(options, lr, total_steps, getattr(optimizer, "defaults", {}), watched)


class OptimizerFactory:
    """Made from the model before it is sharded, when its modules still tell what each parameter is."""

    def __init__(self, config: Config, name: str, model: nn.Module, engine: Engine) -> None:
        self._name, self._model, self._engine = name, model, engine
        self._config, self._lr = config.optimizer_for(name), learning_rate(config, name)
        self._preset = None if self._config._target_ else self._config.name
        self._label = f"The optimizer of {name}, {self._config._target_ or self._preset},"
        self._section = f"models.{name}.optimizer" if config.models[name].optimizer._target_ else "optimizer"
        self._make, self._options = self._find(), self._read_options()
        self._settings = settings_by_path(config, name, model)

    def _find(self) -> Callable[..., Any]:
        if target := self._config._target_:
            found = find(f"{self._section}._target_", target)
            if not callable(found) or (isinstance(found, type) and not hasattr(found, "step")):
                raise InputError(
                    f"{self._section}._target_={target} is not a subclass of Optimizer, or a function that returns one."
                )
            return found
        try:
            return pkgutil.resolve_name(PRESETS[str(self._preset)])
        except ImportError as error:
            if not (package := _PACKAGES.get(str(self._preset))):
                raise
            raise InputError(
                f"{self._label} needs the {package} package ({error}). Install it with: pip install {package}"
            ) from None

    def _read_options(self) -> dict[str, Any]:
        config = self._config
        named = {"betas": config.betas and tuple(config.betas), "eps": config.eps, "momentum": config.momentum}
        named["weight_decay"] = config.weight_decay
        options = {key: value for key, value in named.items() if value is not None} | config.args
        if "lr" in options:
            raise InputError(f"Set the learning rate in models.{self._name}.lr, not in optimizer.args.")
        if self._preset in ("adamw", "adam", "sgd") and not options.keys() & {"fused", "foreach"}:
            can_fuse = self._preset != "sgd" and self._engine.world.backend != "xla"
            options["fused" if can_fuse else "foreach"] = True
        return options

    def build(self) -> torch.optim.Optimizer:
        """Once the engine has sharded the model."""
        paths = {parameter: path for path, parameter in self._engine.parameters(self._name).items()}
        trained = self._engine.trained_parameters(self._name)
        return self._build({parameter: self._settings.get(paths[parameter], {}) for parameter in trained})

    def _build(self, settings: Mapping[Any, Group]) -> torch.optim.Optimizer:
        try:
            optimizer = self._construct(settings)
        except (TypeError, ValueError, RuntimeError, AssertionError) as error:
            preset = self._matching_preset()
            advice = f". The preset models.{self._name}.optimizer={preset} can replace it." if preset else ""
            raise InputError(f"{self._label} rejects its options: {error}{advice}") from error
        for group in optimizer.param_groups:  # the schedule then scales each group's own rate
            if group.get("lr") is not None:
                group[LR_RATIO] = float(group["lr"]) / self._lr
        if has_modes(optimizer):
            optimizer.train()
        return optimizer

    def _construct(self, settings: Mapping[torch.Tensor, Group]) -> Any:
        if not any(settings.values()):
            return self._call(list(settings))
        try:
            optimizer = self._call(grouped(settings, settings))
        except (TypeError, AttributeError):  # it takes only parameters, and sorts them into groups itself
            optimizer = self._call(list(settings))
            split_groups(optimizer, settings, self._lr)
        is_known = "weight_decay" in getattr(optimizer, "defaults", ["weight_decay"])
        if not is_known and any("weight_decay" in own for own in settings.values()):
            raise InputError(f"{self._label} has no weight decay, which models.{self._name}.parts sets.")
        return optimizer

    def _call(self, parameters: list[Any]) -> Any:
        optimizer = self._make(parameters, lr=self._lr, **self._options)
        if not all(hasattr(optimizer, attribute) for attribute in _INTERFACE):
            raise InputError(f"{self._label} returns a {type(optimizer).__name__}, which is not an optimizer.")
        return optimizer

    def check(self, plan: ModelPlan, *, resumes: bool) -> None:
        """Refuses an optimizer that would fail or differ, before any weights load."""
        if self._preset:
            self._build({nn.Parameter(torch.zeros(2, 2)): {}})
            return
        self._try_without_weights()
        if not plan.wrapped:
            return
        world, is_fsdp1 = self._engine.world, self._engine.config.engine == "fsdp1"
        is_flat = is_fsdp1 and (plan.shards > 1 or not self._engine.config.use_orig_params)
        layout = probe.FlatPieces() if is_flat else probe.Rows(world)
        fault = probe.find_fault(
            lambda parameters: self._build({p: {} for p in parameters}), layout, world.device, resumes=resumes
        )
        if fault := next(filter(None, world.gather(fault)), None):
            raise InputError(f"{self._label} {fault}. {self._advice(plan, is_fsdp1=is_fsdp1)}")

    def _try_without_weights(self) -> None:
        trained = {path: p for path, p in self._model.named_parameters() if p.requires_grad}
        settings = {nn.Parameter(torch.empty_like(p, device="meta")): self._settings[at] for at, p in trained.items()}
        try:
            optimizer = self._build(settings)
        except InputError as error:
            if isinstance(error.__cause__, RuntimeError | AssertionError) or "meta" in str(error.__cause__):
                return  # it may only need real tensors, which `build` gives it
            raise
        try:
            optimizer.step()
        except Exception as error:  # with no gradients, any other failure says nothing
            if _asks_for_closure(error):
                raise InputError(
                    f"{self._label} needs a closure that computes the loss again, and a step here computes it once. "
                    f"Choose another in models.{self._name}.optimizer."
                ) from None

    def _matching_preset(self) -> str | None:
        target = (self._config._target_ or "").lower().replace("_", "")
        return next((preset for word, preset in _PRESET_BY_WORD.items() if word in target), None)

    def _advice(self, plan: ModelPlan, *, is_fsdp1: bool) -> str:
        key, preset = f"models.{self._name}", self._matching_preset()
        unsharded = f"{key}.strategy=replicate" + f" {key}.offload=false" * plan.offload
        if is_fsdp1:
            unsharded += " fsdp.engine=fsdp2"
        if preset:
            engine = " fsdp.engine=fsdp2" * (is_fsdp1 and preset not in FSDP1_PRESETS)
            return (
                f"Replace it with {key}.optimizer={preset}{engine}, which works on shards, or keep it with {unsharded}."
            )
        presets = ", ".join(FSDP1_PRESETS if is_fsdp1 else PRESET_OPTIONS)
        return f"Keep it with {unsharded}, or replace it with a preset in {key}.optimizer: {presets}."


def _asks_for_closure(error: Exception) -> bool:
    """It may say so, assert that there is one, or call None."""
    lines = [frame.line or "" for frame in traceback.extract_tb(error.__traceback__)]
    is_misuse = isinstance(error, AssertionError) or "'NoneType' object is not callable" in str(error)
    return "closure" in str(error).lower() or (is_misuse and any("closure" in line for line in lines))
