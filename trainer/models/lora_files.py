"""Reads the adapters of kohya's scripts, LyCORIS, diffusers and PEFT. Each setting is obeyed, idle or refused."""

import itertools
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
from trainer.models.lora_kinds import MAGNITUDE, SCALED_NORM, Adapter
from trainer.models.weights import WeightFiles, read_header, read_json
from trainer.sharding.modules import base_name

PEFT_CONFIG = "adapter_config.json"
PEFT_PREFIX = "base_model.model."
DIFFUSERS_SETTINGS = "lora_adapter_metadata"

Settings = Mapping[str, Any]

_TARGETING = ("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern")
_OBEYED = ("r", "lora_alpha", "alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", *_TARGETING)
_OF_TRAINED_WEIGHTS = ("bias", "modules_to_save", "ensure_weight_tying")
"""The file holds the tensors that these stand for."""
_WITHOUT_EFFECT = (
    *("task_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "lora_dropout", "runtime_config"),  # of the run that trained it
    *("rank_dropout", "rank_dropout_scale", "module_dropout", "init_weights"),  # the same, of LoKr and LoHa
    *("decompose_factor", "decompose_both", "use_effective_conv2d"),  # the tensors show these
    "fan_in_fan_out",  # PEFT goes by the layer's class
    *("megatron_core", "qalora_group_size"),  # each of the rest is read only under a field that is refused
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
)
_ALLOWED_VALUES = {"peft_type": ("LORA", "LOKR", "LOHA"), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}
"""Other initialisations, such as PiSSA, OLoRA and LoftQ, also change the base."""
_PEFT_DEFAULT_ALPHA = 8
DIFFUSERS_FILE = "pytorch_lora_weights.safetensors"
KOHYA_FILE = "lora_kohya.safetensors"
EXPERTS = {"transformer": "high_noise", "transformer_2": "low_noise"}
"""In a pipeline with two, each has those two files for itself."""
PEFT_FILE = "adapter_model.safetensors"
_PEFT_PICKLE = "adapter_model.bin"
DISTILLED_FROM = "distilled_from"
OUR_METADATA = {"format": "pt", "software": "fsdp-trainer"}

HAS_SCALED_NORMS = {"dora_scale": "to be divided by the norm of the base weight"}
"""In the metadata of a file whose `dora_scale` is no magnitude, but a `SCALED_NORM`."""

_FACTOR = re.compile(r"(.+?)(?:\.lora_|\.lora\.|_lora\.|\.lora_linear_layer\.)(A|B|down|up)(?:\.default)?\.weight")
_OTHER_TENSOR = re.compile(
    rf"(.+)\.(lokr_w[12](?:_[ab])?|hada_w[12]_[ab]|dora_scale|{MAGNITUDE})(?:\.default)?(?:\.weight)?"
)
_OWN_NAMES = {"A": "lora_A", "down": "lora_A", "B": "lora_B", "up": "lora_B"}
_LOKR_FACTORS = [({f"lokr_w{n}"}, {f"lokr_w{n}_a", f"lokr_w{n}_b"}) for n in (1, 2)]
_FORMS = (
    *({"lora_A", "lora_B", *scale} for scale in ((), ("dora_scale",), (MAGNITUDE,))),
    {"hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"},
    *(first | second for first, second in itertools.product(*_LOKR_FACTORS)),
)
"""The tensors that a layer may have."""
_OTHER_METHODS = {
    "LoRA of an embedding table": re.compile(r"\.lora_embedding_[AB]"),
    "LyCORIS OFT": re.compile(r"\.b?oft_"),
    "LyCORIS GLoRA": re.compile(r"^lora_\w+\.[ab][12]\.weight"),
    "LyCORIS IA3": re.compile(r"\.on_input$"),
    "LyCORIS with a Tucker core": re.compile(r"\.(lora_mid\.|lokr_t2|hada_t[12])"),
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
                f"The config of {file} sets {field}={value}, and only a LoRA, DoRA, LoKr or LoHa on an unchanged base "
                "can be trained on. Merge it into its base first, with PEFT's merge_and_unload."
            )


def stated_size(file: Path, settings: Settings, spellings: Sequence[str], rank: int | None) -> tuple[int, float]:
    """The rank and alpha of the layer that has these names. Without settings, a change is not scaled.

    `rank` is what its matrices show, which those of a LoKr may not.
    """
    if not settings:
        return rank or 1, rank or 1
    try:
        if not any(_is_target(settings, name) for name in spellings):
            raise InputError(f"{file} adapts {spellings[0]}, which is not among the target_modules of its config.")
        stated_rank = _by_pattern(settings.get("rank_pattern"), spellings, settings.get("r", rank))
        if rank and stated_rank != rank:
            raise InputError(
                f"{file}: {spellings[0]} has rank {rank}, where r and rank_pattern of its config give {stated_rank}."
            )
        usual_alpha = settings.get("lora_alpha", settings.get("alpha", _PEFT_DEFAULT_ALPHA))
        alpha = _by_pattern(settings.get("alpha_pattern"), spellings, usual_alpha)
        return int(stated_rank), float(alpha) * (math.sqrt(stated_rank) if settings.get("use_rslora") else 1)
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


@dataclass
class LoraFile:
    path: Path
    layers: dict[str, Adapter]
    """By the file's own names."""
    others: dict[str, torch.Tensor]
    """Such as the weights of a trained head."""
    peft_settings: Settings
    distilled_from: str | None
    """`base` or `tuned`, if the file says that it is a few-step student of such a teacher."""


def of_expert(file: str, expert: str) -> str:
    return file.replace(".", f"_{EXPERTS[expert]}.")


EXPERT_FILES = tuple(of_expert(file, expert) for file in (DIFFUSERS_FILE, KOHYA_FILE) for expert in EXPERTS)


def find_adapter_file(path: str, model: str | None = None) -> Path | None:
    """In an export, `model` may have a PEFT folder or files of its own."""
    local = Path(path).expanduser()
    if local.is_file() and local.suffix == ".safetensors":
        names = read_header(local)[0]
        is_adapter = any("lora" in name or _OTHER_TENSOR.fullmatch(name) for name in names)
        return local if is_adapter or _other_method(list(names)) else None
    if local.is_file() and local.name == _PEFT_PICKLE:
        return local
    if model and (own := local / f"{model}_lora" / PEFT_FILE).is_file():
        return own
    is_model = any((local / marker).is_file() for marker in ("config.json", "model_index.json"))
    files = [DIFFUSERS_FILE] if is_model else [DIFFUSERS_FILE, PEFT_FILE, _PEFT_PICKLE, KOHYA_FILE]
    if model in EXPERTS:
        files = [of_expert(file, str(model)) for file in files if file in (DIFFUSERS_FILE, KOHYA_FILE)] + files
    return next((local / name for name in files if (local / name).is_file()), None)


def _other_method(names: Sequence[str]) -> str | None:
    return next((method for method, sign in _OTHER_METHODS.items() if any(map(sign.search, names))), None)


def read_lora(file: Path, rename: Callable[[str], str] = str) -> LoraFile:
    """`rename` gives the model's own name of a tensor in a file of PEFT's."""
    stored = WeightFiles(file, file.stem)
    if method := _other_method(list(stored.shapes)):
        raise InputError(
            f"{file} is a {method}, and only a LoRA, DoRA, LoKr or LoHa can be read. Merge it into its base first."
        )
    is_peft_file = file.name in (PEFT_FILE, _PEFT_PICKLE)
    settings = read_settings(file, stored.metadata, is_peft_file=is_peft_file)
    if is_peft_file:
        check_fields(file, settings[PEFT_PREFIX])  # another method's file has no layer to check them for
    tensors = {name: stored.read(name) for name in stored.shapes}
    found = LoraFile(file, {}, {}, settings.get(PEFT_PREFIX, {}), stored.metadata.get(DISTILLED_FROM))
    lacks_alpha = False
    scale_name = SCALED_NORM if stored.metadata.items() >= HAS_SCALED_NORMS.items() else MAGNITUDE
    for layer, names in _tensors_by_layer(file, tensors).items():
        matrices = {own: tensors.pop(name) for own, name in names.items()}
        alpha = tensors.pop(f"{layer}.alpha", tensors.pop(f"{names.get('lora_A')}.alpha", None))
        lacks_alpha |= alpha is None
        rank = _shown_rank(file, layer, matrices)
        prefix = next(prefix for prefix in (PEFT_PREFIX, f"{layer.partition('.')[0]}.", "") if layer.startswith(prefix))
        own = settings.get(prefix) or settings.get("", {})
        check_fields(file, own)
        name = _renamed(f"{layer}.weight", rename).removesuffix(".weight")
        if alpha is None:
            spellings = [each.removeprefix(prefix) for each in (layer, name)] + [layer]
            size = stated_size(file, own, spellings, rank)
        elif rank:  # to kohya's scripts, an alpha of 0 is the rank
            size = rank, (float(alpha.item() or rank) if alpha.numel() == 1 else math.nan)
        else:  # LyCORIS and ComfyUI do not scale a LoKr of two whole matrices
            size = 1, 1.0
        adapter = _adapter(file, layer, matrices, size, scale_name)
        if own.get("use_dora") and adapter.kind != "dora":
            raise InputError(f"The config of {file} sets use_dora, but {layer} has no {MAGNITUDE}.")
        found.layers[name.replace(".processor.", ".")] = adapter
    # Tools that remove layers leave their alphas behind. But one may also be of a layer that seems to have none.
    strays = sorted(name for name in tensors if name.endswith(".alpha") and not name.startswith(PEFT_PREFIX))
    if strays and lacks_alpha:
        raise InputError(f"{file} has {some_of(strays, 3)}, and no layer of that name.")
    found.others = {_renamed(name, rename): tensor for name, tensor in tensors.items() if name not in strays}
    return found


def _tensors_by_layer(file: Path, names: Iterable[str]) -> dict[str, dict[str, str]]:
    """The file's names of each layer's tensors, by PEFT's."""
    layers: dict[str, dict[str, str]] = {}
    for name in names:
        if match := _FACTOR.fullmatch(name) or _OTHER_TENSOR.fullmatch(name):
            layers.setdefault(match[1], {})[_OWN_NAMES.get(match[2], match[2])] = name
    for layer, own in layers.items():
        if own.keys() in ({"lora_A"}, {"lora_B"}):
            raise InputError(f"{file} has only one of the two matrices of {layer}.")
        if own.keys() not in _FORMS:
            raise InputError(
                f"{file}: {layer} has {', '.join(sorted(own))}, which are not the tensors of one LoRA, DoRA, LoKr or "
                "LoHa. Merge it into its base first."
            )
    return layers


def _shown_rank(file: Path, layer: str, tensors: Mapping[str, torch.Tensor]) -> int | None:
    if not all(tensor.is_floating_point() for tensor in tensors.values()):
        raise InputError(f"{file}: the matrices of {layer} are quantised. Use the LoRA that they were made from.")
    matrices = [own for name, own in tensors.items() if name not in ("dora_scale", MAGNITUDE)]
    loha_shapes = {own.shape for name, own in tensors.items() if name.startswith("hada_")}
    if any(own.ndim < 2 or not own.numel() for own in matrices) or len(loha_shapes) > 2:
        raise InputError(f"{file}: the matrices of {layer} do not fit each other.")
    return next((len(tensors[n]) for n in ("lora_A", "hada_w1_b", "lokr_w2_b", "lokr_w1_b") if n in tensors), None)


def _adapter(
    file: Path, layer: str, stored: Mapping[str, torch.Tensor], size: tuple[int, float], scale_name: str
) -> Adapter:
    """With matrices only: programs differ in how they store those of a convolution."""
    tensors = {name: tensor.float() for name, tensor in stored.items()}
    if not (size[0] > 0 and 0 < size[1] < math.inf and all(own.isfinite().all() for own in tensors.values())):
        raise InputError(f"{file}: {layer} has weights that are not finite, or an alpha that is not above 0.")
    scales = {name: tensors.pop(name) for name in ("dora_scale", MAGNITUDE) if name in tensors}
    tensors = {name: tensor.flatten(1) for name, tensor in tensors.items()}
    try:
        if "lokr_w1_a" in tensors:  # it is small, and is trained whole
            tensors["lokr_w1"] = tensors.pop("lokr_w1_a") @ tensors.pop("lokr_w1_b")
        outputs = Adapter(tensors, *size).shape[0]
    except RuntimeError:
        raise InputError(f"{file}: the matrices of {layer} do not fit each other.") from None
    for name, scale in scales.items():
        if scale.numel() != outputs or (name == "dora_scale" and scale.shape[:1] != (outputs,)):
            raise InputError(
                f"{file}: the DoRA of {layer} does not have one magnitude for each output. PEFT cannot train one that "
                "scales the inputs, as LyCORIS does without wd_on_output. Merge it into its base first."
            )
        tensors[scale_name if name == "dora_scale" else MAGNITUDE] = scale.flatten()
    return Adapter(tensors, *size)


def _renamed(name: str, rename: Callable[[str], str]) -> str:
    if not name.startswith(PEFT_PREFIX):
        return name
    return PEFT_PREFIX + rename(base_name(name.removeprefix(PEFT_PREFIX)))
