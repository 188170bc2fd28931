"""LoRA, DoRA, LoKr and LoHa through PEFT, as a mode of any pretrained model."""

import functools
import math
import re
import statistics
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import nn

from trainer.errors import InputError, some_of
from trainer.models.lora_files import DIFFUSERS_FILE, OUR_METADATA, PEFT_FILE, PEFT_PREFIX, find_adapter_file
from trainer.models.lora_kinds import MAGNITUDE, ZERO_AT_START, Adapter, row_norms
from trainer.models.lora_layers import (
    LoraStart,
    adaptable_layers,
    is_transposed,
    start_from,
    takes_adapter,
    targeted_layers,
)
from trainer.models.lora_names import KnownNames
from trainer.models.lora_peft import prepare_layers
from trainer.models.settings import LoraConfig, PartConfig
from trainer.models.spec import ModelSpec, WeightReader, part_of
from trainer.models.weights import Weights
from trainer.seeding import derive_seed
from trainer.sharding.meta_device import parameters_on_meta
from trainer.sharding.modules import ADAPTER_NAME, base_name, canonical_names, paths_by_parameter
from trainer.sharding.quantization import QuantizedLinear

DEFAULT_RANK = 16


class Size(NamedTuple):
    rank: int
    alpha: float


class _OnDemand(Mapping[str, torch.Tensor]):
    """Calls a function among the values each time that it is read."""

    def __init__(self, values: Mapping[str, torch.Tensor | Callable[[], torch.Tensor]]) -> None:
        self._values = values

    def __getitem__(self, name: str) -> torch.Tensor:
        value = self._values[name]
        return value() if callable(value) else value

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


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
        self.kind = self._kind()
        self.factor = self._factor()
        self.recorded_sizes = self._recorded_sizes()
        """Empty unless they come from a file. The config keeps them, since a checkpoint must open without that file."""
        self.sizes = self.recorded_sizes or self._configured_sizes()
        """Of each layer that has an adapter."""
        self._refuse_what_peft_lacks()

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
        if not self.options.path:
            return None
        file = adapter_file(f"models.{self._name}.lora.path", self.options.path, self._name)
        return start_from(file, self._name, self.plain, self._known_names)

    def _kind(self) -> str:
        wanted = self.options.kind
        if not self.start:
            return wanted or "lora"
        found = self.start.kind
        if wanted not in (None, found) and (found, wanted) != ("lora", "dora"):
            raise InputError(
                f"{self.start.file.path} is of the kind {found}, which cannot become {wanted}. "
                f"Set models.{self._name}.lora.kind={found}, or leave it unset."
            )
        return wanted or found

    def _factor(self) -> int | None:
        key, wanted = f"models.{self._name}.lora.factor", self.options.factor
        if wanted and self.kind != "lokr":
            raise InputError(f"{key} applies only to lora.kind=lokr.")
        if self.kind != "lokr" or not self.start:
            return wanted
        file, factors = self.start.file.path, self.start.factors(self.plain, wanted)
        if not factors:
            raise InputError(f"No one {key} gives the shapes of all layers of {file}. Merge it into its base first.")
        if wanted and wanted not in factors:
            raise InputError(f"{file} has another factor than {wanted}. Leave {key} unset.")
        return factors[0]

    def _refuse_what_peft_lacks(self) -> None:
        key = f"models.{self._name}.lora"
        for path, groups in self._grouped_layers().items():
            if self.kind == "dora" or self.sizes[path].rank % groups:
                raise InputError(
                    f"{path} of {self._name} is a convolution in {groups} groups. PEFT gives it no DoRA, and a LoRA "
                    f"only of a rank that {groups} divides. Leave it out of {key}.targets, or use {key}.kind=lokr."
                )
        if self.kind in ("lora", "dora"):
            return
        if self.options.dropout:
            raise InputError(f"{key}.dropout applies to the kinds lora and dora, and {key}.kind is {self.kind}.")
        if transposed := [path for path in self.sizes if is_transposed(self.plain.get_submodule(path))]:
            raise InputError(
                f"{key}.kind={self.kind}: PEFT has none for Conv1D layers, such as {transposed[0]}. Use lora or dora."
            )

    def _grouped_layers(self) -> dict[str, int]:
        """With their groups. PEFT's LoRA mixes those, so no weight of such a layer can hold its change."""
        groups = {path: getattr(self.plain.get_submodule(path), "groups", 1) for path in self.sizes}
        return {path: count for path, count in groups.items() if count > 1 and self.kind in ("lora", "dora")}

    def check_mergeable(self) -> None:
        for path in self._grouped_layers():
            raise InputError(
                f"A LoRA cannot be merged into {path} of {self._name}, which is a grouped convolution. Export it "
                f"unmerged, or train it with models.{self._name}.lora.kind=lokr."
            )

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
        sizes = {}
        for path, layer in start.layers.items():
            rank = options.rank if options.rank and layer.takes_rank(options.rank) else layer.rank
            sizes[path] = Size(rank, options.alpha or layer.alpha * (rank / layer.rank))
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
        shared: dict[str, Any] = {
            "r": usual.rank,
            "rank_pattern": exceptions("rank"),
            "alpha_pattern": exceptions("alpha"),
            "target_modules": _exactly(self.sizes) if any(p.endswith(endings) for p in others) else list(self.sizes),
        }
        if self.kind == "lokr":
            return peft.LoKrConfig(alpha=usual.alpha, decompose_factor=self.factor or -1, **shared)
        if self.kind == "loha":
            return peft.LoHaConfig(alpha=usual.alpha, **shared)
        return peft.LoraConfig(
            lora_alpha=usual.alpha,
            lora_dropout=self.options.dropout,
            use_dora=self.kind == "dora",
            fan_in_fan_out=any(is_transposed(self.plain.get_submodule(path)) for path in self.sizes),
            **shared,
        )

    def construct(self) -> nn.Module:
        import peft

        config = self.peft_config()
        config.target_modules = _exactly(self.sizes)
        with parameters_on_meta():
            model = peft.inject_adapter_in_model(config, self.base.construct())
        prepare_layers(map(model.get_submodule, self.sizes), self.kind)
        for name, parameter in model.named_parameters():
            if base_name(name) in self.trained_whole:
                parameter.requires_grad_(True)
        return model

    def stored_names(self, model: nn.Module) -> dict[str, str]:
        plain = {name: base_name(name) for name in model.state_dict() if not ADAPTER_NAME.fullmatch(name)}
        stored = self.base.stored_names(self.plain)
        return {name: stored[base] for name, base in plain.items() if base in stored}

    def added_weights(self, model: nn.Module) -> Mapping[str, torch.Tensor]:
        """PEFT's own start, one matrix zero and the others uniform, but seeded for each layer."""
        added: dict[str, Any] = self._replaced_weights(model)
        for path in self.sizes:
            layer = model.get_submodule(path)
            generator = torch.Generator().manual_seed(derive_seed(self._seed, "init", self._name, path))
            earlier = self._earlier(path)
            for name, parameter in layer.named_parameters(prefix=path):
                if not (match := ADAPTER_NAME.fullmatch(name)):
                    continue
                if match[2] == MAGNITUDE:  # only when it is loaded, since it needs the base's weight
                    added[name] = functools.partial(self._magnitude, path, layer, earlier, parameter.shape)
                elif earlier:
                    added[name] = earlier.tensors[match[2]].reshape(parameter.shape).clone()
                else:
                    added[name] = torch.zeros(parameter.shape)
                    if match[2] not in ZERO_AT_START:
                        nn.init.kaiming_uniform_(added[name], a=math.sqrt(5), generator=generator)
        return _OnDemand(added)

    def _earlier(self, layer: str) -> Adapter | None:
        """What the file to start from has for a layer."""
        if not self.start or layer not in self.start.layers:
            return None
        if not self.start.layers[layer].takes_rank(self.sizes[layer].rank):
            raise InputError(f"{self.options.path} has another rank for {layer} than this run.")
        return self.start.layers[layer].resized(*self.sizes[layer])

    def _magnitude(self, path: str, layer: Any, earlier: Adapter | None, shape: torch.Size) -> torch.Tensor:
        """A new DoRA changes nothing, also where the model holds a quantised weight."""
        base = layer.base_layer
        if isinstance(base, QuantizedLinear):
            packed = base.read_packed(self._base_reader, f"{path}.weight", slice(None), base.packed_weight.device)
            weight = base.unpack(packed).cpu()
        else:
            weight = self.base_weight(path)
        if not row_norms(weight).all():
            raise InputError(
                f"A DoRA divides by the length of each row, and {path} of {self._name} has a row of zeros. "
                f"Leave it out of models.{self._name}.lora.targets, or use lora.kind=lora."
            )
        return (earlier.magnitude(weight) if earlier else row_norms(weight)).reshape(shape)

    @functools.cached_property
    def _base_reader(self) -> WeightReader:
        return WeightReader(self.base, self.plain)

    def base_weight(self, layer: str) -> torch.Tensor:
        """With the outputs first."""
        weight = self._base_reader.read(f"{layer}.weight")
        return weight.T if is_transposed(self.plain.get_submodule(layer)) else weight

    def _replaced_weights(self, model: nn.Module) -> dict[str, torch.Tensor]:
        """A checkpoint holds no frozen parameter, so the file may change only those that are trained."""
        if not (self.start and self.start.weights):
            return {}
        canonical, base = canonical_names(self.plain), self._base_reader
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

    def adapters(self, trained: Mapping[str, torch.Tensor]) -> dict[str, Adapter]:
        """By layer, from tensors under the model's own names."""
        tensors: dict[str, dict[str, torch.Tensor]] = {path: {} for path in self.sizes}
        for match in filter(None, map(ADAPTER_NAME.fullmatch, trained)):
            tensors[match[1]][match[2]] = trained[match[0]]
        return {path: Adapter(tensors[path], *size) for path, size in self.sizes.items()}

    def merge(self, own_name: str, weight: torch.Tensor, trained: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """A base weight with the adapter's change added."""
        layer = own_name.removesuffix(".base_layer.weight")
        if layer not in self.sizes:
            return weight
        adapter = self.adapters({name: own for name, own in trained.items() if name.startswith(layer)})[layer]
        if is_transposed(self.plain.get_submodule(layer)):
            return adapter.merged_into(weight.T).T.contiguous()
        return adapter.merged_into(weight)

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


def adapter_file(key: str, path: str, model: str) -> Path:
    if not (file := find_adapter_file(path, model)):
        raise InputError(
            f"{key}: {path} is not a LoRA in a .safetensors file, or a folder with {DIFFUSERS_FILE} or {PEFT_FILE}."
        )
    return file


def _exactly(paths: Collection[str]) -> str:
    return "|".join(f"^{re.escape(path)}" for path in paths)


def has_only_adapters(adapter: Collection[str]) -> bool:
    """It has no trained part and no changed buffer, which only PEFT's own files can hold."""
    return all(map(ADAPTER_NAME.fullmatch, adapter))


def stored_form(adapter: Mapping[str, torch.Tensor], prefix: str = "") -> dict[str, torch.Tensor]:
    """Under the names of PEFT's files."""

    def stored(match: re.Match[str]) -> str:
        return f"{match[1]}.{match[2]}" + ".weight" * (match[2] in ("lora_A", "lora_B"))

    return {prefix + re.sub(f"^{ADAPTER_NAME.pattern}$", stored, name): tensor for name, tensor in adapter.items()}
