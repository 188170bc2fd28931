"""The part of a LoRA file that belongs to one model, under that model's own names."""

import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

from trainer.errors import InputError, some_of
from trainer.models.lora_files import LoraFile, LowRank, read_lora
from trainer.models.lora_names import KnownNames, spelled, swaps_halves, text_encoder_path
from trainer.models.lora_settings import PEFT_PREFIX
from trainer.models.lora_targets import adaptable_layers, weight_shape
from trainer.sharding.modules import base_name


@dataclass
class LoraStart:
    file: LoraFile
    layers: dict[str, LowRank] = field(default_factory=dict)
    weights: dict[str, torch.Tensor] = field(default_factory=dict)
    """Parameters and buffers that replace the base's."""
    taken: set[str] = field(default_factory=set)
    """The file's names of both."""


def start_from(source: Path, name: str, model: nn.Module, known: KnownNames) -> LoraStart:
    file = read_lora(source, _renamer(model))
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
            pieces = _fitted(adapter, shapes, f"{file.path} is an adapter for another model: {stored} differs.")
            if spelling not in layers and spelling in originals and swaps_halves(model, paths[0]):
                pieces = [pieces[0].with_halves_swapped()]
            # Zeros hold the place of a layer that has no adapter, in a fused one.
            start.layers |= {
                p: piece for p, piece in zip(paths, pieces, strict=True) if piece.down.any() or len(paths) == 1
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
        raise InputError(f"{file.path} has no plain LoRA for {name}.{held}")
    return start


def _renamer(model: nn.Module) -> Callable[[str], str]:
    if not hasattr(getattr(model, "config", None), "model_type") or not hasattr(model, "base_model_prefix"):
        return str
    from trainer.models.conversions import renamer  # a job with no such model need not import transformers

    return renamer(model)


def _refuse_leftovers(start: LoraStart, name: str) -> None:
    """Whatever else a file holds for a layer, such as a bias or a scale, would change what its matrices mean."""
    file, layers = start.file, tuple(f"{layer}." for layer in start.taken)
    others = (stored for stored in file.others if stored not in start.taken)
    if extra := sorted(stored for stored in others if stored.replace(".processor.", ".").startswith(layers)):
        raise InputError(
            f"{file.path} is not a plain LoRA for {name}: it also holds {some_of(extra, 3)}. Merge it into its base "
            "first."
        )


def _other_spellings(class_name: str, path: str) -> set[str]:
    """Those of other releases of transformers, and of diffusers' attention processors."""
    moved = {path, path.removeprefix("text_model."), text_encoder_path(class_name, path)}
    in_processors = {re.sub(r"\b(q|k|v|out)_proj$", r"to_\1", each).replace("to_out.0", "to_out") for each in moved}
    return moved | in_processors


def _fitted(adapter: LowRank, shapes: list[tuple[int, ...]], complaint: str) -> list[LowRank]:
    """Programs differ in whether they store a 1x1 convolution as a matrix."""
    rows, inputs = [shape[0] for shape in shapes], shapes[0][1:]
    fits_down = adapter.down.shape[1] == inputs[0] and adapter.down[0].numel() == math.prod(inputs)
    if not fits_down or len(adapter.up) != sum(rows) or adapter.up[0].numel() != adapter.rank:
        raise InputError(complaint)
    return LowRank(adapter.down.reshape(adapter.rank, *inputs), adapter.up.flatten(1), adapter.alpha).split(rows)


def _take_weights(start: LoraStart, model: nn.Module, prefixes: Collection[str]) -> None:
    state = model.state_dict()
    for stored, tensor in start.file.others.items():
        for own in (base_name(stored.removeprefix(prefix)) for prefix in prefixes if stored.startswith(prefix)):
            if own in state and (state[own].shape or (1,)) == (tensor.shape or (1,)):
                start.weights[own] = tensor.reshape(state[own].shape)
                start.taken.add(stored)
