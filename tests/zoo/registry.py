"""Draws architectures from the libraries' registries by a seeded rule, which knows nothing of what passes."""

import functools
import hashlib
import re
from pathlib import Path

import diffusers.models
import transformers
from transformers.models.auto import modeling_auto as auto
from transformers.models.auto.configuration_auto import model_type_to_module_name

# How many of each kind the first draw takes, and each later one.
QUOTAS = {
    "language": (6, 3),
    "experts": (4, 2),
    "state-space": (3, 1),
    "vision": (3, 1),
    "convolutional": (2, 1),
    "audio": (3, 2),
    "vision-language": (4, 2),
    "unet": (2, 1),
    "dit": (3, 2),
    "vae": (3, 2),
    "timm": (4, 2),
    "torchvision": (3, 1),
}
DIFFUSERS_FOLDERS = {"unet": "unets.", "dit": "transformers.", "vae": "autoencoders."}
_TEXT = ("SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM")
_AUDIO = ("AUDIO_CLASSIFICATION", "CTC", "SPEECH_SEQ_2_SEQ")
_VISION_LANGUAGE = ("ZERO_SHOT_IMAGE_CLASSIFICATION", "IMAGE_TEXT_TO_TEXT")


def source_of(model_type, prefix):
    """Reading a file is far cheaper than importing it."""
    folder = Path(transformers.__file__).parent / "models" / model_type_to_module_name(model_type)
    return "".join(file.read_text() for file in sorted(folder.glob(f"{prefix}_*.py")))


def _classes(*tasks):
    """One class for each model type."""
    tables = (getattr(auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in tasks)
    return {kind: name if isinstance(name, str) else name[0] for table in tables for kind, name in table.items()}


@functools.cache
def _transformers_kinds():
    kinds = {}
    for model_type, name in _classes(*_TEXT).items():
        source = source_of(model_type, "configuration")
        has_state = re.search(r"mamba|state_size|rwkv|lru_width|xlstm", source, re.IGNORECASE)
        has_experts = re.search(r"num_experts|num_local_experts|n_routed_experts", source)
        kinds[model_type] = "state-space" if has_state else "experts" if has_experts else "language", name
    for model_type, name in _classes("IMAGE_CLASSIFICATION").items():
        attends = re.search(r"_heads", source_of(model_type, "configuration"))
        kinds[model_type] = "vision" if attends else "convolutional", name
    kinds |= {model_type: ("audio", name) for model_type, name in _classes(*_AUDIO).items()}
    return kinds | {model_type: ("vision-language", name) for model_type, name in _classes(*_VISION_LANGUAGE).items()}


def torchvision_families():
    from torchvision import models

    families = {}
    for name in models.list_models(module=models):
        families.setdefault(models.get_model_builder(name).__module__.rpartition(".")[2], []).append(name)
    return families


def pool(kind):
    """Class names, or for timm and torchvision the families, each of which has many sizes of one architecture."""
    if kind == "timm":
        import timm

        return timm.list_modules()
    if kind == "torchvision":
        return list(torchvision_families())
    if kind in DIFFUSERS_FOLDERS:
        listed = diffusers.models._import_structure.items()
        return [name for module, names in listed if module.startswith(DIFFUSERS_FOLDERS[kind]) for name in names]
    return [name for own_kind, name in _transformers_kinds().values() if own_kind == kind]


def shuffled(kind, seed):
    """By a hash of each name, so that a new release of a library leaves the order of the others as it is."""
    return sorted(set(pool(kind)), key=lambda name: hashlib.sha256(f"{seed}/{name}".encode()).digest())
