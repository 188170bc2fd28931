"""Which layers of a model get an adapter, and which part of a LoRA file each one starts from."""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer.errors import InputError, some_of, suggest
from trainer.models.conversions import renamer
from trainer.models.lora_files import PEFT_PREFIX, LoraFile, read_lora
from trainer.models.lora_kinds import Adapter
from trainer.models.lora_names import KnownNames, spelled, swaps_halves, text_encoder_path
from trainer.models.lora_peft import first_factor_size
from trainer.models.settings import PartConfig
from trainer.models.spec import check_patterns, is_in, part_of
from trainer.sharding.modules import base_name, matches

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
            for path, module in model.named_modules():
                if matches(target, path) and not list(module.children()):
                    raise InputError(
                        f"models.{name}.lora.targets: {path} takes no adapter. Only Linear and Conv2d layers do, if "
                        "their weight is not tied and they are not inside an nn.MultiheadAttention."
                    )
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


@dataclass
class LoraStart:
    file: LoraFile
    layers: dict[str, Adapter] = field(default_factory=dict)
    weights: dict[str, torch.Tensor] = field(default_factory=dict)
    """Parameters and buffers that replace the base's."""
    taken: set[str] = field(default_factory=set)
    """The file's names of both."""

    @property
    def kind(self) -> str:
        """Where a DoRA has no magnitude for a layer, that gets the one which changes nothing."""
        kinds = {layer.kind for layer in self.layers.values()}
        if len(kinds) > 1 and kinds != {"lora", "dora"}:
            raise InputError(
                f"{self.file.path} mixes {' and '.join(sorted(kinds))} in one model, which trains with one lora.kind. "
                "Merge it into its base first."
            )
        return "dora" if "dora" in kinds else kinds.pop()

    def factors(self, model: nn.Module, wanted: int | None) -> list[int | None]:
        """The values of `lora.factor` that give the shapes of a LoKr."""
        shapes: set[tuple[int, int]] = set()
        for path, layer in self.layers.items():
            shapes.update(zip(weight_shape(model.get_submodule(path))[:2], layer.tensors["lokr_w1"].shape, strict=True))
        candidates = [wanted, None, *sorted({first for _, first in shapes})]
        return [each for each in candidates if all(first_factor_size(size, each) == first for size, first in shapes)]


def start_from(source: Path, name: str, model: nn.Module, known: KnownNames) -> LoraStart:
    file = read_lora(source, renamer(model))
    layers, start = adaptable_layers(model), LoraStart(file)
    prefixes = (PEFT_PREFIX, f"{name}.", *known.prefixes)
    own = {spelling: [path] for path in layers for spelling in _other_spellings(type(model).__name__, path)}
    originals = known.originals(model, layers)
    own |= originals | {path: [path] for path in layers}
    by_stored_name = {spelled(prefix, spelling): spelling for prefix in (*prefixes, "") for spelling in own}
    for stored, adapter in file.layers.items():
        if spelling := by_stored_name.get(stored):
            paths = own[spelling]
            shapes = [weight_shape(layers[path]) for path in paths]
            is_swapped = spelling not in layers and spelling in originals and swaps_halves(model, paths[0])
            pieces = _fitted(adapter, shapes, file.path, stored, is_swapped=is_swapped)
            start.layers |= {
                path: piece
                for path, piece in zip(paths, pieces, strict=True)
                if len(paths) == 1 or not _holds_a_place(piece)
            }
            start.taken.add(stored)
    _take_weights(start, model, prefixes)
    _refuse_leftovers(start, name)
    left = {*file.layers, *file.others} - start.taken
    if all(stored.startswith(prefixes) for stored in start.taken):
        unknown = sorted(stored for stored in left if stored.startswith(prefixes))
    else:  # its names have no prefix, so only a text encoder's can be told from this model's
        unknown = sorted(stored for stored in left if not stored.startswith(("text_encoder", "lora_te")))
    if unknown:
        raise InputError(f"{file.path} is an adapter for another model: {name} has no place for {some_of(unknown, 3)}.")
    if not start.layers:
        held = f" It has {some_of(sorted(file.layers), 2)}." if file.layers else ""
        raise InputError(f"{file.path} has no adapter for {name}.{held}")
    return start


def left_out(starts: Collection[LoraStart]) -> dict[Path, set[str]]:
    """By file, the names that none of these has taken."""
    left = {start.file.path.resolve(): {*start.file.layers, *start.file.others} for start in starts}
    for start in starts:
        left[start.file.path.resolve()] -= start.taken
    return {file: names for file, names in left.items() if names}


def _refuse_leftovers(start: LoraStart, name: str) -> None:
    """Whatever else a file holds for a layer, such as a bias or a scale, would change what its matrices mean."""
    file, layers = start.file, tuple(f"{layer}." for layer in start.taken)
    others = (stored for stored in file.others if stored not in start.taken)
    if extra := sorted(stored for stored in others if stored.replace(".processor.", ".").startswith(layers)):
        raise InputError(
            f"{file.path} is more than an adapter for {name}: it also holds {some_of(extra, 3)}. "
            "Merge it into its base first."
        )


def _other_spellings(class_name: str, path: str) -> set[str]:
    """Those of other releases of transformers, and of diffusers' attention processors."""
    moved = {path, path.removeprefix("text_model."), text_encoder_path(class_name, path)}
    in_processors = {re.sub(r"\b(q|k|v|out)_proj$", r"to_\1", each).replace("to_out.0", "to_out") for each in moved}
    return moved | in_processors


def _holds_a_place(piece: Adapter) -> bool:
    """Zeros stand for a layer that has no adapter, in a fused one."""
    return piece.kind == "lora" and not piece.tensors["lora_A"].any()


def _fitted(
    adapter: Adapter, shapes: list[tuple[int, ...]], file: Path, stored: str, *, is_swapped: bool
) -> list[Adapter]:
    """One for each of the layers that diffusers has in place of the stored one."""
    rows, inputs = [shape[0] for shape in shapes], shapes[0][1:]
    if adapter.shape != (sum(rows), math.prod(inputs)):
        raise InputError(f"{file} is an adapter for another model: {stored} differs.")
    if adapter.kind == "lokr":
        if len(rows) > 1 or (is_swapped and len(adapter.tensors["lokr_w1"]) % 2):
            raise InputError(
                f"{file}: diffusers has the rows of {stored} in other layers or in another order, and a part of a "
                "Kronecker product is no LoKr. Merge it into its base first."
            )
        adapter = _as_peft_builds_it(adapter, shapes[0])
    return (adapter.with_halves_swapped() if is_swapped else adapter).split(rows)


def _as_peft_builds_it(lokr: Adapter, shape: tuple[int, ...]) -> Adapter:
    """PEFT makes the second factor whole if the rank is at least half of its longer side."""
    first = lokr.tensors["lokr_w1"]
    least = math.ceil(max(shape[0] // first.shape[0], shape[1] // first.shape[1]) / 2)
    if "lokr_w2" not in lokr.tensors and lokr.rank < least:
        return lokr
    rank = max(lokr.rank, least)
    return Adapter({"lokr_w1": first, "lokr_w2": lokr.second_factor()}, rank, lokr.alpha * (rank / lokr.rank))


def _take_weights(start: LoraStart, model: nn.Module, prefixes: Collection[str]) -> None:
    state = model.state_dict()
    for stored, tensor in start.file.others.items():
        for own in (base_name(stored.removeprefix(prefix)) for prefix in prefixes if stored.startswith(prefix)):
            if own in state and (state[own].shape or (1,)) == (tensor.shape or (1,)):
                start.weights[own] = tensor.reshape(state[own].shape)
                start.taken.add(stored)
