"""LoRA through PEFT, as a mode of any pretrained model."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from trainer.config.schema import LoraConfig
from trainer.errors import InputError, some_of, suggest
from trainer.models.spec import AdaptedSpec, ModelSpec, parameters_on_meta
from trainer.models.weights import Weights, read_header, read_json
from trainer.seeding import derive_seed

DIFFUSERS_FILE, PEFT_FILE = "pytorch_lora_weights.safetensors", "adapter_model.safetensors"
_PEFT_PREFIX = "base_model.model."
_ADAPTER_NAME = re.compile(r"(.*)\.(lora_[AB])(?:\.default)?\.weight")


def find_adapter_file(path: str) -> Path | None:
    local = Path(path).expanduser()
    if local.is_file() and local.suffix == ".safetensors":
        return local if any("lora" in name for name in read_header(local)[0]) else None
    if (
        any((local / marker).is_file() for marker in ("config.json", "model_index.json"))
        and not (local / DIFFUSERS_FILE).is_file()
    ):
        return None
    return next((local / name for name in (DIFFUSERS_FILE, PEFT_FILE) if (local / name).is_file()), None)


def _is_transposed(module: nn.Module) -> bool:
    return type(module).__name__ == "Conv1D"  # GPT-2's linear layers


class LoraSpec(AdaptedSpec):
    def __init__(self, name: str, base: ModelSpec, options: LoraConfig, seed: int) -> None:
        self._name, self._options, self._seed = name, options, seed
        self.base, self.origin, self.traits = base, base.origin, base.traits
        self._alpha = options.alpha or options.rank
        self._plain = base.build_empty()
        self._layers = self._choose_layers(self._plain)
        self._earlier = self._read_earlier(options.path) if options.path else {}

    def find_weights(self) -> Weights:
        return self.base.weights

    def _choose_layers(self, model: Any) -> dict[str, nn.Module]:
        uses = [id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False)]
        unseen = {id(m.out_proj) for m in model.modules() if isinstance(m, nn.MultiheadAttention)}
        layers = {
            path: module
            for path, module in model.named_modules()
            if (isinstance(module, nn.Linear | nn.Conv2d) or _is_transposed(module))
            # Merging into a tied weight would change its other uses too.
            and uses.count(id(module.weight)) == 1
            and id(module) not in unseen
        }

        def named(target: str) -> set[str]:
            return {path for path in layers if f".{path}".endswith(f".{target}")}

        for target in self._options.targets or ():
            if not named(target):
                leaves = {re.sub(r".*?(\w+(\.\d+)?)$", r"\1", path) for path in layers}
                raise InputError(
                    f"models.{self._name}.lora.targets: no layer is named '{target}'. {suggest(target, leaves)}"
                )
        chosen = set().union(*map(named, self._options.targets or self.traits.lora_targets))
        head = getattr(model, "get_output_embeddings", lambda: None)()
        chosen = chosen or {path for path, m in layers.items() if not isinstance(m, nn.Conv2d) and m is not head}
        return {path: module for path, module in layers.items() if path in chosen}

    def peft_config(self) -> Any:
        import peft

        return peft.LoraConfig(
            r=self._options.rank,
            lora_alpha=self._alpha,
            target_modules=list(self._layers),
            fan_in_fan_out=any(map(_is_transposed, self._layers.values())),
        )

    def construct(self) -> nn.Module:
        import peft

        config = self.peft_config()
        config.target_modules = "|".join(map(re.escape, self._layers))  # PEFT takes a list as endings of names
        with parameters_on_meta():
            return peft.inject_adapter_in_model(config, self.base.construct())

    def stored_names(self, model: nn.Module) -> dict[str, str]:
        plain = {name: name.replace(".base_layer.", ".") for name in model.state_dict()}
        stored = self.base.stored_names(self._plain)
        return {name: stored[base] for name, base in plain.items() if base in stored}

    def added_weights(self, model: nn.Module) -> dict[str, torch.Tensor]:
        """PEFT's own start, A uniform and B zero, but seeded for each layer."""
        added = {}
        for name, parameter in model.named_parameters():
            if match := _ADAPTER_NAME.fullmatch(name):
                added[name] = torch.zeros(parameter.shape)
                if match.groups() in self._earlier:
                    if self._earlier[match.groups()].shape != parameter.shape:
                        raise InputError(f"{self._options.path} is an adapter for another model: {match[1]} differs.")
                    added[name].copy_(self._earlier[match.groups()])
                elif match[2] == "lora_A":
                    generator = torch.Generator().manual_seed(derive_seed(self._seed, "init", self._name, match[1]))
                    nn.init.kaiming_uniform_(added[name], a=math.sqrt(5), generator=generator)
        return added

    def _read_earlier(self, path: str) -> dict[tuple[str, ...], torch.Tensor]:
        key, file = f"models.{self._name}.lora", find_adapter_file(path)
        if not file:
            raise InputError(
                f"{key}.path: {path} is not a LoRA file, or a folder with {DIFFUSERS_FILE} or {PEFT_FILE}."
            )
        if file.name == PEFT_FILE:
            prefix, settings = _PEFT_PREFIX, read_json(file.with_name("adapter_config.json"))
        else:
            prefix = f"{self._name}."
            metadata = json.loads(read_header(file)[1].get("lora_adapter_metadata", "{}"))
            settings = {name.removeprefix(prefix): value for name, value in metadata.items() if name.startswith(prefix)}
        own = {name.removeprefix(prefix): t.float() for name, t in load_file(file).items() if name.startswith(prefix)}
        varied = any(settings.get(option) for option in ("use_dora", "use_rslora", "alpha_pattern"))
        if not own or varied or not all(map(_ADAPTER_NAME.fullmatch, own)):
            raise InputError(f"{key}.path: {file} has no plain LoRA for {self._name} in the form of diffusers or PEFT.")
        earlier = {}
        for name, tensor in own.items():
            layer, side = _ADAPTER_NAME.fullmatch(name).groups()  # type: ignore[union-attr]
            layer = layer if layer in self._layers else layer.removeprefix("text_model.")
            if (rank := tensor.shape[side == "lora_B"]) != self._options.rank:
                raise InputError(f"{file} has rank {rank}. Set {key}.rank={rank}.")
            # Under another alpha, the adapter still starts as the same function.
            earlier[layer, side] = (
                tensor * settings.get("lora_alpha", rank) / self._alpha if side == "lora_B" else tensor
            )
        if extra := sorted({layer for layer, _ in earlier} - self._layers.keys()):
            raise InputError(f"{file} also adapts {some_of(extra, 3)}. Add them to {key}.targets.")
        return dict(earlier.items())

    def merge(self, own_name: str, weight: torch.Tensor, adapter: Mapping[str, torch.Tensor]) -> torch.Tensor:
        layer = own_name.removesuffix(".base_layer.weight")
        if layer not in self._layers:
            return weight
        down, up = (adapter[f"{layer}.lora_{side}.default.weight"].flatten(1) for side in "AB")
        change = up @ down * (self._alpha / self._options.rank)
        return weight.float() + (change.T if _is_transposed(self._layers[layer]) else change).reshape(weight.shape)

    def export_adapter(self, adapter: Mapping[str, torch.Tensor], folder: Path) -> None:
        self.peft_config().save_pretrained(folder)
        save_file(stored_form(adapter, _PEFT_PREFIX), folder / PEFT_FILE, metadata={"format": "pt"})

    def export_config(self, folder: Path, dtype: torch.dtype) -> None:
        self.base.export_config(folder, dtype)


def stored_form(adapter: Mapping[str, torch.Tensor], prefix: str = "") -> dict[str, torch.Tensor]:
    return {prefix + name.replace(".default.", "."): tensor for name, tensor in adapter.items()}
