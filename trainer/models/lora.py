"""LoRA through PEFT, as a mode of any pretrained model."""

import functools
import math
import re
import statistics
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import nn

from trainer.errors import InputError, some_of
from trainer.models.lora_files import DIFFUSERS_FILE, OUR_METADATA, PEFT_FILE, PEFT_PREFIX, LowRank, find_adapter_file
from trainer.models.lora_layers import (
    LoraStart,
    adaptable_layers,
    is_transposed,
    start_from,
    takes_adapter,
    targeted_layers,
)
from trainer.models.lora_names import KnownNames
from trainer.models.settings import LoraConfig, PartConfig
from trainer.models.spec import ModelSpec, WeightReader, part_of
from trainer.models.weights import Weights
from trainer.seeding import derive_seed
from trainer.sharding.meta_device import parameters_on_meta
from trainer.sharding.modules import ADAPTER_NAME, base_name, canonical_names, paths_by_parameter

DEFAULT_RANK = 16


class Size(NamedTuple):
    rank: int
    alpha: float


class LoraSpec(ModelSpec):
    """A frozen base model with adapters. A checkpoint holds only those, and the parts that are trained whole."""

    def __init__(
        self,
        name: str,
        base: ModelSpec,
        options: LoraConfig,
        seed: int,
        parts: Mapping[str, PartConfig] | None = None,
        known_names: KnownNames | None = None,
    ) -> None:
        self._name, self.options, self._seed, self._parts = name, options, seed, parts or {}
        self._known_names = known_names or KnownNames()
        self.base, self.origin, self.traits = base, base.origin, base.traits
        self.plain = base.build_empty()
        """The model without adapters, on the meta device."""
        self.trained_whole = {
            paths[0]
            for parameter, paths in paths_by_parameter(self.plain).items()
            if parameter.requires_grad and part_of(self._parts, *paths).mode == "train"
        }
        self.recorded_sizes = self._recorded_sizes()
        """Empty unless they come from a file. The config keeps them, since a checkpoint must open without that file."""
        self.sizes = self.recorded_sizes or self._configured_sizes()
        """Of each layer that has an adapter."""

    @property
    def usual(self) -> Size:
        return statistics.mode(self.sizes.values())

    def use_configured_sizes(self) -> None:
        self.recorded_sizes, self.sizes = {}, self._configured_sizes()

    def config_files(self) -> list[Path]:
        return self.base.config_files()

    def late_state(self, model: nn.Module) -> dict[str, Any]:
        return self.base.late_state(model)

    def find_weights(self) -> Weights:
        return self.base.weights

    @functools.cached_property
    def start(self) -> LoraStart | None:
        if not (path := self.options.path):
            return None
        if not (file := find_adapter_file(path, self._name)):
            raise InputError(
                f"models.{self._name}.lora.path: {path} is not a LoRA in a .safetensors file, "
                f"or a folder with {DIFFUSERS_FILE} or {PEFT_FILE}."
            )
        return start_from(file, self._name, self.plain, self._known_names)

    def _configured_sizes(self, rank: int = DEFAULT_RANK, alpha: float | None = None) -> dict[str, Size]:
        options = self.options
        size = Size(options.rank or rank, options.alpha or alpha or options.rank or rank)
        return dict.fromkeys(
            targeted_layers(self._name, self.plain, options.targets, self.traits.lora_targets, self._parts), size
        )

    def _recorded_sizes(self) -> dict[str, Size]:
        key, layers = f"models.{self._name}.lora.layers", self.options.layers
        if unknown := sorted(layers.keys() - adaptable_layers(self.plain).keys()):
            raise InputError(f"{key}: {self._name} has no layer {some_of(unknown, 3)}.")
        if layers:
            return {path: Size(int(rank), alpha) for path, (rank, alpha) in layers.items()}
        return self._sizes_in(self.start) if self.start else {}

    def _sizes_in(self, start: LoraStart) -> dict[str, Size]:
        key, options, file = f"models.{self._name}", self.options, start.file.path
        sizes = {path: Size(layer.rank, options.alpha or layer.alpha) for path, layer in start.layers.items()}
        ranks = sorted({size.rank for size in sizes.values()})
        if options.rank and ranks != [options.rank]:
            if len(ranks) > 1:
                raise InputError(f"{file} has the ranks {some_of(ranks)}. Leave {key}.lora.rank unset.")
            raise InputError(f"{file} has rank {ranks[0]}. Set {key}.lora.rank={ranks[0]}, or leave it unset.")
        if excluded := sorted(path for path in sizes if not takes_adapter(self._parts, path)):
            raise InputError(f"{file} also adapts {some_of(excluded, 3)}, to which {key}.parts give another mode.")
        if options.targets or any(part.mode == "lora" for part in self._parts.values()):
            targeted = self._configured_sizes(*statistics.mode(sizes.values()))
            if options.targets and (extra := sorted(sizes.keys() - targeted.keys())):
                raise InputError(f"{file} also adapts {some_of(extra, 3)}. Add them to {key}.lora.targets.")
            sizes = targeted | sizes
        return {path: sizes[path] for path in adaptable_layers(self.plain) if path in sizes}

    def peft_config(self) -> Any:
        import peft

        usual = self.usual

        def exceptions(field: str) -> dict[str, Any]:
            """One expression for each value: PEFT tries every expression on every layer."""
            paths: dict[float, list[str]] = {}
            for path, size in self.sizes.items():
                paths.setdefault(getattr(size, field), []).append(path)
            return {_exactly(own): value for value, own in paths.items() if value != getattr(usual, field)}

        # PEFT takes a list as endings of names, so `proj_out` would also mean that layer of every block.
        others = [path for path, _ in self.plain.named_modules() if path not in self.sizes]
        endings = tuple(f".{path}" for path in self.sizes)
        return peft.LoraConfig(
            r=usual.rank,
            lora_alpha=usual.alpha,
            rank_pattern=exceptions("rank"),
            alpha_pattern=exceptions("alpha"),
            lora_dropout=self.options.dropout,
            target_modules=_exactly(self.sizes) if any(p.endswith(endings) for p in others) else list(self.sizes),
            fan_in_fan_out=any(is_transposed(self.plain.get_submodule(path)) for path in self.sizes),
        )

    def construct(self) -> nn.Module:
        import peft

        config = self.peft_config()
        config.target_modules = _exactly(self.sizes)
        with parameters_on_meta():
            model = peft.inject_adapter_in_model(config, self.base.construct())
        for name, parameter in model.named_parameters():
            if base_name(name) in self.trained_whole:
                parameter.requires_grad_(True)
        return model

    def stored_names(self, model: nn.Module) -> dict[str, str]:
        plain = {name: base_name(name) for name in model.state_dict() if not ADAPTER_NAME.fullmatch(name)}
        stored = self.base.stored_names(self.plain)
        return {name: stored[base] for name, base in plain.items() if base in stored}

    def added_weights(self, model: nn.Module) -> dict[str, torch.Tensor]:
        """PEFT's own start, A uniform and B zero, but seeded for each layer."""
        added, earlier = self._replaced_weights(model), self.start.layers if self.start else {}
        for name, parameter in model.named_parameters():
            if not (match := ADAPTER_NAME.fullmatch(name)):
                continue
            layer, side = match.groups()
            added[name] = torch.zeros(parameter.shape)
            if layer in earlier and earlier[layer].rank == self.sizes[layer].rank:
                factors = earlier[layer].with_alpha(self.sizes[layer].alpha)
                added[name].copy_((factors.down if side == "lora_A" else factors.up).reshape(parameter.shape))
            elif layer in earlier:
                raise InputError(f"{self.options.path} has another rank for {layer} than this run.")
            elif side == "lora_A":
                generator = torch.Generator().manual_seed(derive_seed(self._seed, "init", self._name, layer))
                nn.init.kaiming_uniform_(added[name], a=math.sqrt(5), generator=generator)
        return added

    def _replaced_weights(self, model: nn.Module) -> dict[str, torch.Tensor]:
        """A checkpoint holds no frozen parameter, so the file may change only those that are trained."""
        if not (self.start and self.start.weights):
            return {}
        canonical, base = canonical_names(self.plain), WeightReader(self.base, self.plain)
        self._refuse_untied(self.start, base)
        weights = {canonical[name]: tensor for name, tensor in self.start.weights.items()}
        frozen = (weights.keys() & dict(self.plain.named_parameters()).keys()) - self.trained_whole
        if changed := sorted(n for n in frozen if not torch.equal(base.read(n).to(weights[n].dtype), weights[n])):
            raise InputError(
                f"{self.start.file.path} also holds trained weights: {some_of(changed, 3)}. "
                f"Match them in a part of models.{self._name}.parts with mode=train."
            )
        names = [name for name in model.state_dict() if not ADAPTER_NAME.fullmatch(name)]
        return {name: weights[base_name(name)] for name in names if base_name(name) in weights.keys() - frozen}

    def _refuse_untied(self, start: LoraStart, base: WeightReader) -> None:
        """PEFT trains a copy of each of `modules_to_save`, which is then no longer tied to anything."""
        settings = start.file.peft_settings
        copied = () if settings.get("ensure_weight_tying") else tuple(settings.get("modules_to_save") or ())
        for paths in (paths for paths in paths_by_parameter(self.plain).values() if len(paths) > 1):
            stored = [path for path in paths if path in start.weights]
            values = [start.weights[path] for path in stored]
            is_copy = [path.rpartition(".")[0].endswith(copied) for path in stored]
            if stored and len(stored) < len(paths) and all(is_copy):
                values.append(base.read(paths[0]).to(values[0].dtype))
            if not all(torch.equal(values[0], value) for value in values):
                raise InputError(
                    f"Under its modules_to_save, {start.file.path} has other values for {' than for '.join(paths)}, "
                    f"which {self._name} ties. Merge it into its base first, with PEFT's merge_and_unload."
                )

    def factors(self, adapter: Mapping[str, torch.Tensor], layer: str) -> LowRank:
        down, up = (adapter[f"{layer}.lora_{side}.default.weight"] for side in "AB")
        return LowRank(down, up, self.sizes[layer].alpha)

    def merge(self, own_name: str, weight: torch.Tensor, adapter: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """A base weight with the adapter's change added."""
        layer = own_name.removesuffix(".base_layer.weight")
        if layer not in self.sizes:
            return weight
        factors = self.factors(adapter, layer)
        change = factors.up.flatten(1) @ factors.down.flatten(1) * (factors.alpha / factors.rank)
        change = change.T if is_transposed(self.plain.get_submodule(layer)) else change
        return weight.float() + change.reshape(weight.shape)

    def export_adapter(self, adapter: Mapping[str, torch.Tensor], folder: Path) -> None:
        config = self.peft_config()
        config.modules_to_save = self._modules_to_save() or None
        config.save_pretrained(folder)
        save_file(stored_form(adapter, PEFT_PREFIX), folder / PEFT_FILE, metadata=OUR_METADATA)

    def _modules_to_save(self) -> list[str]:
        """The layers that PEFT can keep a trained copy of. It loads the file's other tensors over the base's."""
        modules = dict(self.plain.named_modules(remove_duplicate=False))
        untied = {paths[0] for paths in paths_by_parameter(self.plain).values() if len(paths) == 1}
        return [
            path
            for path in sorted({name.rpartition(".")[0] for name in self.trained_whole} - {""})
            if {f"{path}.{leaf}" for leaf in modules[path].state_dict()} <= self.trained_whole & untied
            and isinstance(modules[path], nn.Linear | nn.Conv2d | nn.Embedding | nn.LayerNorm)
            and not any(other.endswith(f".{path}") for other in modules)  # PEFT takes these as endings too
        ]

    def export_config(self, folder: Path, dtype: torch.dtype) -> None:
        self.base.export_config(folder, dtype)


def _exactly(paths: Collection[str]) -> str:
    return "|".join(f"^{re.escape(path)}" for path in paths)


def is_plain_lora(adapter: Collection[str]) -> bool:
    """It has no trained part and no changed buffer, which only PEFT's own files can hold."""
    return all(map(ADAPTER_NAME.fullmatch, adapter))


def stored_form(adapter: Mapping[str, torch.Tensor], prefix: str = "") -> dict[str, torch.Tensor]:
    return {prefix + ADAPTER_NAME.sub(r"\1.\2.weight", name): tensor for name, tensor in adapter.items()}
