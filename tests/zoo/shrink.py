"""Makes the settings of any architecture tiny, by the names of its settings alone."""

import re
from typing import NamedTuple

VOCABULARY, IMAGE_SIDE = 128, 64


class Size(NamedTuple):
    width: int
    heads: int
    layers: int


# Architectures tie their sizes to each other in different ways, so several are tried.
SIZES = (Size(32, 4, 2), Size(32, 4, 4), Size(128, 1, 2))

_RANDOM = re.compile(r"drop|jitter|noise|mask_\w*prob")
_HEAD_WIDTH = re.compile(r"head_dim|d_kv|d_head|head_size|dim_head|kv_channels|rotary_dim")
_HEADS = re.compile(r"heads$|n_head$|num_head$")
_LAYERS = re.compile(r"(?<!shared_)layers$|n_layer$|^depths?$|num_\w*blocks$|layers_per_block|depth$")
_EXPERTS = re.compile(r"(num|n)_(local_|routed_)?experts$")
_CHOSEN_EXPERTS = re.compile(r"experts_per_tok|top_?k$|selected_experts")
_GROUPS = re.compile(r"n_groups?$|topk_group|first_k_dense|num_dense_layers")
_LENGTH = re.compile(r"max_\w*(position|len)|n_positions|context_length")
_WIDTH = re.compile(r"size|dim|width|channels|d_model|embd|d_ff|d_inner|d_state|d_ssm|rank|features|d_embed|filters")
_NOT_WIDTH = re.compile(r"image|patch|window|max|kernel|stride|sample|mel|feature_size|grid|block_size|axes|rope_dim")


def shrunk(settings, size, keep=None):
    """The settings that change, with nested ones as whole dicts. Keys that match `keep` stay as they are."""
    counts = [value for key, value in settings.items() if _LAYERS.search(key) and type(value) is int and value > 4]
    changes, special_tokens = {}, iter(range(VOCABULARY - 1, 0, -1))
    for key, value in settings.items():
        if keep and re.search(keep, key):
            continue
        if isinstance(value, dict) and ("model_type" in value or key.endswith("_config")):
            changes[key] = value | shrunk(value, size)
        elif re.search(r"token_(id|index)$", key) and type(value) is int and value >= VOCABULARY:
            changes[key] = next(special_tokens)
        elif isinstance(value, list | tuple) and len(value) in counts:  # an entry for each layer: keep every sort
            sorts = [item for index, item in enumerate(value) if item not in value[:index]]
            changes[key] = [_small(key, item, size) for item in (sorts * size.layers)[: size.layers]]
        elif isinstance(value, list | tuple):
            changes[key] = [_small(key, item, size._replace(layers=1)) for item in value]
        else:
            changes[key] = _small(key, value, size)
    if (sections := (settings.get("rope_parameters") or {}).get("mrope_section")) and size.width != 128:
        changes["rope_parameters"] = settings["rope_parameters"] | {"mrope_section": [2, 1, 1, 0][: len(sections)]}
    return {key: value for key, value in changes.items() if value != settings[key]}


def _small(key, value, size):
    if key == "apply_spec_augment":
        return False
    if isinstance(value, float):
        return 0.0 if _RANDOM.search(key) else value
    if type(value) is not int:
        return value
    limits = (
        ("vocab_size" in key, VOCABULARY),
        (key in ("image_size", "img_size"), IMAGE_SIDE),
        (_HEAD_WIDTH.search(key), size.width // size.heads),
        (_CHOSEN_EXPERTS.search(key), 2),
        (_EXPERTS.search(key), 4),
        (_GROUPS.search(key), 1),
        (_LAYERS.search(key), size.layers),
        (_LENGTH.search(key), 256),
        (_WIDTH.search(key) and not _NOT_WIDTH.search(key), size.width),
    )
    if _HEADS.search(key) and value > 1:
        # A state-space layer is twice as wide as its model.
        return size.heads * 2 if "mamba" in key else size.heads
    return next((min(value, limit) for applies, limit in limits if applies), value)
