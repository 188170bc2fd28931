"""Which layers of a model get an adapter."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from trainer.errors import InputError, suggest
from trainer.models.parts import check_patterns, is_in, part_of
from trainer.models.settings import PartConfig
from trainer.sharding.modules import matches

Layers = dict[str, nn.Module]


def is_transposed(layer: nn.Module) -> bool:
    return type(layer).__name__ == "Conv1D"  # GPT-2's linear layers


def weight_shape(layer: Any) -> tuple[int, ...]:
    """Outputs, inputs, and a convolution's kernel size."""
    return tuple(layer.weight.shape[::-1] if is_transposed(layer) else layer.weight.shape)


def adaptable_layers(model: Any) -> Layers:
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    never_called = {id(module.out_proj) for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
    return {
        path: module
        for path, module in model.named_modules()
        if (isinstance(module, nn.Linear | nn.Conv2d) or is_transposed(module))
        # Merging into a tied weight would change its other uses too.
        and uses[id(module.weight)] == 1
        and id(module) not in never_called
    }


def takes_adapter(parts: Mapping[str, PartConfig], layer: str) -> bool:
    """A layer whose weight is in a trained or a frozen part takes none."""
    return part_of(parts, f"{layer}.weight").mode in (None, "lora")


def targeted_layers(
    name: str, model: Any, targets: Sequence[str] | None, defaults: Sequence[str], parts: Mapping[str, PartConfig]
) -> list[str]:
    """In the model's own order."""
    layers = adaptable_layers(model)
    for target in targets or ():
        if not any(matches(target, path) for path in layers):
            leaves = {re.sub(r".*?(\w+(\.\d+)?)$", r"\1", path) for path in layers}
            raise InputError(f"models.{name}.lora.targets: no layer is named '{target}'. {suggest(target, leaves)}")
    chosen = {path for path in layers if any(matches(target, path) for target in targets or defaults)}
    head = getattr(model, "get_output_embeddings", lambda: None)()
    chosen = chosen or _linear({path: layer for path, layer in layers.items() if layer is not head})
    parameters = [path for path, _ in model.named_parameters(remove_duplicate=False)]
    for label, part in parts.items():
        key = f"models.{name}.parts.{label}"
        check_patterns(f"{key}.match", part.match if part.mode else (), parameters)
        if part.mode == "lora":
            inside = {path: layer for path, layer in layers.items() if is_in(part, f"{path}.weight")}
            if not targets and not chosen & inside.keys():
                chosen |= _linear(inside) or inside.keys()
            if not chosen & inside.keys():
                wanted = f"models.{name}.lora.targets" if targets else "a linear or convolutional kind that is not tied"
                raise InputError(f"{key}.mode=lora, but the part has no layer of {wanted}.")
    if not (kept := [path for path in layers if path in chosen and takes_adapter(parts, path)]):
        raise InputError(f"No layer of {name} is left to take an adapter. See models.{name}.lora.targets and .parts.")
    return kept


def _linear(layers: Layers) -> set[str]:
    return {path for path, layer in layers.items() if not isinstance(layer, nn.Conv2d)}
