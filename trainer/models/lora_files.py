"""Reads the LoRA files of kohya's scripts, diffusers and PEFT. Each of their settings is obeyed, idle or refused."""

import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from trainer.errors import InputError, some_of
from trainer.models import internals
from trainer.models.weights import WeightFiles, read_header, read_json
from trainer.sharding.modules import base_name

PEFT_CONFIG = "adapter_config.json"
PEFT_PREFIX = "base_model.model."
DIFFUSERS_SETTINGS = "lora_adapter_metadata"

Settings = Mapping[str, Any]

_TARGETING = ("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern")
_OBEYED = ("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", *_TARGETING)
_OF_TRAINED_WEIGHTS = ("bias", "modules_to_save", "ensure_weight_tying")
"""The file holds the tensors that these stand for."""
_WITHOUT_EFFECT = (
    *("task_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "lora_dropout", "runtime_config"),  # of the run that trained it
    "fan_in_fan_out",  # PEFT goes by the layer's class
    *("megatron_core", "qalora_group_size"),  # each of the rest is read only under a field that is refused
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
)
_ALLOWED_VALUES = {"peft_type": ("LORA",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}
"""Other initialisations, such as PiSSA, OLoRA and LoftQ, also change the base."""
_PEFT_DEFAULT_ALPHA = 8
DIFFUSERS_FILE = "pytorch_lora_weights.safetensors"
KOHYA_FILE = "lora_kohya.safetensors"
PEFT_FILE = "adapter_model.safetensors"
_PEFT_PICKLE = "adapter_model.bin"
DISTILLED_FROM = "distilled_from"
OUR_METADATA = {"format": "pt", "software": "fsdp-trainer"}

_FACTOR = re.compile(r"(.+?)(?:\.lora_|\.lora\.|_lora\.|\.lora_linear_layer\.)(A|B|down|up)(?:\.default)?\.weight")
_OTHER_METHODS = {
    "DoRA": re.compile(r"dora_scale|lora_magnitude_vector"),
    "LoRA of an embedding table": re.compile(r"\.lora_embedding_[AB]"),
    "LyCORIS LoHa": re.compile(r"\.hada_"),
    "LyCORIS LoKr": re.compile(r"\.lokr_"),
    "LyCORIS OFT": re.compile(r"\.b?oft_"),
    "LyCORIS GLoRA": re.compile(r"^lora_\w+\.[ab][12]\.weight"),
    "LyCORIS IA3": re.compile(r"\.on_input$"),
    "LyCORIS LoCon with a Tucker core": re.compile(r"\.lora_mid\."),
    "LyCORIS with full differences": re.compile(r"\.(diff|diff_b|w_norm|b_norm)$"),
}


def read_settings(file: Path, metadata: Mapping[str, str], *, is_peft_file: bool) -> dict[str, Settings]:
    """By the prefix of the layers that they are for."""
    beside = file.with_name(PEFT_CONFIG)
    if is_peft_file:
        return dict.fromkeys((PEFT_PREFIX, ""), read_json(beside))
    if beside.is_file() and DIFFUSERS_SETTINGS not in metadata:
        return {PEFT_PREFIX: read_json(beside)}
    try:
        fields = dict(json.loads(metadata.get(DIFFUSERS_SETTINGS, "{}")))
    except (ValueError, TypeError) as error:
        raise InputError(f"Cannot read the {DIFFUSERS_SETTINGS} of {file}: {error}") from None
    settings: dict[str, Any] = {}
    for key, value in fields.items():
        model, dot, field = key.rpartition(".")
        settings.setdefault(model + dot, {})[field] = value
    return settings


def check_fields(file: Path, settings: Settings) -> None:
    """PEFT's options are off when they are empty, so a field of a later release passes only then."""
    for field, value in settings.items():
        is_known = field in (*_OBEYED, *_OF_TRAINED_WEIGHTS, *_WITHOUT_EFFECT)
        if value and not is_known and value not in _ALLOWED_VALUES.get(field, ()):
            raise InputError(
                f"The config of {file} sets {field}={value}, and only a plain LoRA on an unchanged base can be "
                "trained on. Merge it into its base first, with PEFT's merge_and_unload."
            )


def stated_alpha(file: Path, settings: Settings, spellings: Sequence[str], rank: int) -> float:
    """Of the layer that has these names. Without settings, a change is not scaled."""
    if not settings:
        return rank
    try:
        if not any(_is_target(settings, name) for name in spellings):
            raise InputError(f"{file} adapts {spellings[0]}, which is not among the target_modules of its config.")
        stated_rank = _by_pattern(settings.get("rank_pattern"), spellings, settings.get("r", rank))
        if stated_rank != rank:
            raise InputError(
                f"{file}: {spellings[0]} has rank {rank}, where r and rank_pattern of its config give {stated_rank}."
            )
        alpha = _by_pattern(settings.get("alpha_pattern"), spellings, settings.get("lora_alpha", _PEFT_DEFAULT_ALPHA))
        return float(alpha) * (math.sqrt(rank) if settings.get("use_rslora") else 1)
    except (TypeError, ValueError, AttributeError, re.error) as error:
        raise InputError(f"The config of {file} has a bad value in one of {', '.join(_OBEYED)}: {error}") from None


def _by_pattern(values: Mapping[str, Any] | None, spellings: Sequence[str], default: Any) -> Any:
    values = values or {}
    keys = (internals.matching_pattern(values, name) for name in spellings)
    return next((values[key] for key in keys if key in values), default)


def _is_target(settings: Settings, layer: str) -> bool:
    if settings.get("target_modules") in (None, "all-linear"):
        return True
    return internals.is_lora_target({key: settings.get(key) for key in _TARGETING}, layer)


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
    peft_settings: Settings
    distilled_from: str | None
    """`base` or `tuned`, if the file says that it is a few-step student of such a teacher."""


def find_adapter_file(path: str, model: str | None = None) -> Path | None:
    """In an export, `model` may have a PEFT folder of its own."""
    local = Path(path).expanduser()
    if local.is_file() and local.suffix == ".safetensors":
        names = read_header(local)[0]
        return local if any("lora" in name for name in names) or _other_method(list(names)) else None
    if local.is_file() and local.name == _PEFT_PICKLE:
        return local
    if model and (own := local / f"{model}_lora" / PEFT_FILE).is_file():
        return own
    is_model = any((local / marker).is_file() for marker in ("config.json", "model_index.json"))
    files = [DIFFUSERS_FILE] if is_model else [DIFFUSERS_FILE, PEFT_FILE, _PEFT_PICKLE, KOHYA_FILE]
    return next((local / name for name in files if (local / name).is_file()), None)


def _other_method(names: Sequence[str]) -> str | None:
    return next((method for method, sign in _OTHER_METHODS.items() if any(map(sign.search, names))), None)


def read_lora(file: Path, rename: Callable[[str], str] = str) -> LoraFile:
    """`rename` gives the model's own name of a tensor in a file of PEFT's."""
    stored = WeightFiles(file, file.stem)
    if method := _other_method(list(stored.shapes)):
        raise InputError(
            f"{file} is a {method}, and only a plain LoRA can be trained on. Merge it into its base first."
        )
    is_peft_file = file.name in (PEFT_FILE, _PEFT_PICKLE)
    settings = read_settings(file, stored.metadata, is_peft_file=is_peft_file)
    if is_peft_file:
        check_fields(file, settings[PEFT_PREFIX])  # another method's file has no layer to check them for
    tensors = {name: stored.read(name) for name in stored.shapes}
    found = LoraFile(file, {}, {}, settings.get(PEFT_PREFIX, {}), stored.metadata.get(DISTILLED_FROM))
    lacks_alpha = False
    for layer, sides in _factors(file, tensors).items():
        down, up = tensors.pop(sides["down"]), tensors.pop(sides["up"])
        alpha = tensors.pop(f"{layer}.alpha", tensors.pop(f"{sides['down']}.alpha", None))
        lacks_alpha |= alpha is None
        _check_factors(file, layer, down, up)
        prefix = next(prefix for prefix in (PEFT_PREFIX, f"{layer.partition('.')[0]}.", "") if layer.startswith(prefix))
        own = settings.get(prefix) or settings.get("", {})
        check_fields(file, own)
        name = _renamed(f"{layer}.weight", rename).removesuffix(".weight")
        if alpha is None:
            spellings = [each.removeprefix(prefix) for each in (layer, name)] + [layer]
            value = stated_alpha(file, own, spellings, len(down))
        else:  # to kohya's scripts, an alpha of 0 is the rank
            value = (alpha.item() or len(down)) if alpha.numel() == 1 else math.nan
        if not (0 < value < math.inf and down.float().isfinite().all() and up.float().isfinite().all()):
            raise InputError(f"{file}: {layer} has weights that are not finite, or an alpha that is not above 0.")
        found.layers[name.replace(".processor.", ".")] = LowRank(down.float(), up.float(), float(value))
    # Tools that remove layers leave their alphas behind. But one may also be of a layer that seems to have none.
    strays = sorted(name for name in tensors if name.endswith(".alpha") and not name.startswith(PEFT_PREFIX))
    if strays and lacks_alpha:
        raise InputError(f"{file} has {some_of(strays, 3)}, and no layer of that name.")
    found.others = {_renamed(name, rename): tensor for name, tensor in tensors.items() if name not in strays}
    return found


def _factors(file: Path, names: Iterable[str]) -> dict[str, dict[str, str]]:
    """The names of each layer's `down` and `up`."""
    factors: dict[str, dict[str, str]] = {}
    for match in filter(None, map(_FACTOR.fullmatch, names)):
        side = "down" if match[2] in ("A", "down") else "up"
        factors.setdefault(match[1], {})[side] = match[0]
    for layer in (layer for layer, sides in factors.items() if len(sides) < 2):
        raise InputError(f"{file} has only one of the two matrices of {layer}.")
    return factors


def _check_factors(file: Path, layer: str, down: torch.Tensor, up: torch.Tensor) -> None:
    if min(down.ndim, up.ndim) < 2 or not 0 < len(down) == up.shape[1]:
        raise InputError(f"{file}: the two matrices of {layer} do not fit each other.")
    if not (down.is_floating_point() and up.is_floating_point()):
        raise InputError(f"{file}: the matrices of {layer} are quantised. Use the LoRA that they were made from.")


def _renamed(name: str, rename: Callable[[str], str]) -> str:
    if not name.startswith(PEFT_PREFIX):
        return name
    return PEFT_PREFIX + rename(base_name(name.removeprefix(PEFT_PREFIX)))
