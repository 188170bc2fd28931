"""Reads the LoRA files of kohya's scripts, diffusers and PEFT."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from trainer.errors import InputError
from trainer.models.parts import ADAPTER_NAME
from trainer.models.weights import read_header, read_json

DIFFUSERS_FILE = "pytorch_lora_weights.safetensors"
KOHYA_FILE = "lora_kohya.safetensors"
PEFT_FILE = "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."
DIFFUSERS_SETTINGS = "lora_adapter_metadata"
OUR_METADATA = {"format": "pt", "software": "fsdp-trainer"}

_FACTOR = re.compile(r"(.+?)(?:\.lora_|\.lora\.|_lora\.|\.lora_linear_layer\.)(A|B|down|up)(?:\.default)?\.weight")
_OTHER_METHODS = {
    "DoRA": re.compile(r"dora_scale|lora_magnitude_vector"),
    "LyCORIS LoHa": re.compile(r"\.hada_"),
    "LyCORIS LoKr": re.compile(r"\.lokr_"),
    "LyCORIS OFT": re.compile(r"\.b?oft_"),
    "LyCORIS GLoRA": re.compile(r"^lora_\w+\.[ab][12]\.weight"),
    "LyCORIS IA3": re.compile(r"\.on_input$"),
    "LyCORIS LoCon with a Tucker core": re.compile(r"\.lora_mid\."),
    "LyCORIS with full differences": re.compile(r"\.(diff|diff_b|w_norm|b_norm)$"),
}


@dataclass(frozen=True)
class LowRank:
    """The change to one layer's weight: `up @ down * alpha / rank`."""

    down: torch.Tensor
    up: torch.Tensor
    alpha: float

    @property
    def rank(self) -> int:
        return len(self.down)

    def with_alpha(self, alpha: float) -> "LowRank":
        """The same change."""
        return self if alpha == self.alpha else LowRank(self.down, self.up * self.alpha / alpha, alpha)

    def with_halves_swapped(self) -> "LowRank":
        return LowRank(self.down, self.up.roll(len(self.up) // 2, 0), self.alpha)

    def split(self, rows: Sequence[int]) -> list["LowRank"]:
        """One for each layer of a fused one. They share `down`, unless each uses its own part of the rank alone."""
        ups, count = self.up.split(list(rows)), len(rows)
        if count > 1 and self.rank % count == 0:
            blocks = [up.chunk(count, 1)[index] for index, up in enumerate(ups)]
            if torch.equal(torch.block_diag(*blocks), self.up):
                return [LowRank(*pair, self.alpha / count) for pair in zip(self.down.chunk(count), blocks, strict=True)]
        return [LowRank(self.down, up, self.alpha) for up in ups]

    @staticmethod
    def fuse(layers: Sequence["LowRank"]) -> "LowRank":
        """The inverse of `split`."""
        first, down = layers[0], torch.cat([layer.down for layer in layers])
        ups = [layer.with_alpha(first.alpha * (layer.rank / first.rank)).up for layer in layers]
        return LowRank(down, torch.block_diag(*ups), first.alpha * (len(down) / first.rank))


@dataclass
class LoraFile:
    path: Path
    layers: dict[str, LowRank]
    """By the file's own names."""
    others: dict[str, torch.Tensor]
    """Such as the weights of a trained head."""
    uniform_layers: set[str]
    """Those that another program wrote with `lora_A` and `lora_B`, under one alpha for the whole model."""


def find_adapter_file(path: str, model: str | None = None) -> Path | None:
    """In an export, `model` may have a PEFT folder of its own."""
    local = Path(path).expanduser()
    if local.is_file() and local.suffix == ".safetensors":
        names = read_header(local)[0]
        return local if any("lora" in name for name in names) or _other_method(list(names)) else None
    if model and (own := local / f"{model}_lora" / PEFT_FILE).is_file():
        return own
    is_model = any((local / marker).is_file() for marker in ("config.json", "model_index.json"))
    files = [DIFFUSERS_FILE] if is_model else [DIFFUSERS_FILE, PEFT_FILE, KOHYA_FILE]
    return next((local / name for name in files if (local / name).is_file()), None)


def _other_method(names: Sequence[str]) -> str | None:
    return next((method for method, sign in _OTHER_METHODS.items() if any(map(sign.search, names))), None)


def read_lora(file: Path) -> LoraFile:
    names, metadata = read_header(file)
    if method := _other_method(list(names)):
        raise InputError(
            f"{file} is a {method}, and only a plain LoRA can be trained on. Merge it into its base first."
        )
    tensors, settings = load_file(file), _peft_settings(file, metadata)
    found = LoraFile(file, {}, {}, set())
    factors: dict[str, dict[str, str]] = {}
    for name in names:
        if match := _FACTOR.fullmatch(name):
            side = "down" if match[2] in ("A", "down") else "up"
            factors.setdefault(match[1], {})[side] = name
    for layer, sides in factors.items():
        if len(sides) < 2:
            raise InputError(f"{file} has only one of the two matrices of {layer}.")
        down, up, alpha = tensors.pop(sides["down"]), tensors.pop(sides["up"]), tensors.pop(f"{layer}.alpha", None)
        if min(down.ndim, up.ndim) < 2 or not 0 < len(down) == up.shape[1]:
            raise InputError(f"{file}: the two matrices of {layer} do not fit each other.")
        prefix = next(prefix for prefix in (PEFT_PREFIX, f"{layer.partition('.')[0]}.", "") if layer.startswith(prefix))
        own = settings.get(prefix) or settings.get("", {})
        stated = _stated_alpha(own, layer.removeprefix(prefix) if prefix in settings else layer, len(down))
        # To kohya's scripts, an alpha of 0 is the rank.
        value = stated if alpha is None else (alpha.item() or len(down)) if alpha.numel() == 1 else math.nan
        if not (0 < value < math.inf and down.float().isfinite().all() and up.float().isfinite().all()):
            raise InputError(f"{file}: {layer} has weights that are not finite, or an alpha that is not above 0.")
        found.layers[layer.replace(".processor.", ".")] = LowRank(down.float(), up.float(), float(value))
        varies = alpha is not None or own.get("alpha_pattern") or own.get("use_rslora")
        if (
            ADAPTER_NAME.fullmatch(sides["down"])
            and not varies
            and metadata.get("software") != OUR_METADATA["software"]
        ):
            found.uniform_layers.add(layer)
    found.others = {name: tensor for name, tensor in tensors.items() if not name.endswith(".alpha")}
    return found


def _peft_settings(file: Path, metadata: dict[str, str]) -> dict[str, dict[str, Any]]:
    """The fields of PEFT's `LoraConfig`, by the prefix of the layers that they are for."""
    beside = file.with_name("adapter_config.json")
    if file.name == PEFT_FILE or (beside.is_file() and DIFFUSERS_SETTINGS not in metadata):
        return {PEFT_PREFIX: read_json(beside)}
    try:
        fields = dict(json.loads(metadata.get(DIFFUSERS_SETTINGS, "{}")))
    except (ValueError, TypeError) as error:
        raise InputError(f"Cannot read the {DIFFUSERS_SETTINGS} of {file}: {error}") from None
    settings: dict[str, dict[str, Any]] = {}
    for key, value in fields.items():
        model, dot, field = key.rpartition(".")
        settings.setdefault(model + dot, {})[field] = value
    return settings


def _stated_alpha(settings: dict[str, Any], layer: str, rank: int) -> float:
    from peft.utils.other import get_pattern_key

    by_pattern = settings.get("alpha_pattern") or {}
    alpha = by_pattern.get(get_pattern_key(by_pattern, layer), settings.get("lora_alpha", rank))
    return alpha * math.sqrt(rank) if settings.get("use_rslora") else alpha
