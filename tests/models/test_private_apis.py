"""What the package uses of its model libraries beyond their public interfaces. A name that has gone fails by itself."""

import ast
import pkgutil
from pathlib import Path

import pytest
import torch
import transformers
from diffusers import AutoencoderKL

import trainer
from trainer.models import internals

LIBRARIES = ("diffusers", "transformers", "peft", "torchao")
SOURCES = {file: ast.parse(file.read_text()) for file in sorted(Path(trainer.__file__).parent.rglob("*.py"))}
METHODS = [
    *(f"transformers.PreTrainedModel.{name}" for name in ("_from_config", "initialize_weights", "_no_split_modules")),
    *(f"transformers.PreTrainedModel._keys_to_ignore_on_load_{kind}" for kind in ("missing", "unexpected")),
    *(f"transformers.PreTrainedModel._keep_in_fp32_modules{ending}" for ending in ("", "_strict")),
    *(f"diffusers.ModelMixin.{name}" for name in ("_keep_in_fp32_modules", "_no_split_modules", "_repeated_blocks")),
    *(
        f"transformers.core_model_loading.WeightConverter.{name}"
        for name in ("add_tensor", "convert", "reverse_transform", "rename_source_key")
    ),
    "transformers.Qwen2_5_VLModel.get_rope_index",
    "diffusers.ZImageTransformer2DModel.patchify_and_embed",
    "diffusers.loaders.TextualInversionLoaderMixin.maybe_convert_prompt",
]
"""Those that are used on an object, which the source does not tell."""


def deep_names(tree):
    """What a file imports from below a library's top, and what it reads of that or replaces in it."""
    imported = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] in LIBRARIES:
            imported |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    yield from (name for name in imported.values() if name.count(".") > 1)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in imported:
            yield f"{imported[node.value.id]}.{node.attr}"
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "replaced":
            owner, name, _ = node.args
            if getattr(owner, "id", None) in imported:
                yield f"{imported[owner.id]}.{name.value}"


NAMES = sorted({*METHODS, *(name for tree in SOURCES.values() for name in deep_names(tree))})


@pytest.mark.parametrize("name", NAMES)
def test_it_is_still_there(name):
    owner, _, attribute = name.rpartition(".")
    assert hasattr(pkgutil.resolve_name(owner), attribute) or pkgutil.resolve_name(name)


def test_imports_reads_and_replacements_are_all_found():
    assert set(NAMES) >= {
        "peft.utils.other.get_pattern_key",
        "transformers.core_model_loading.apply_renamings",
        "transformers.masking_utils.find_packed_sequence_indices",
    }


def test_all_tied_weights_keys_and_is_hf_initialized():
    sizes = {"n_layer": 1, "n_embd": 4, "n_head": 1, "vocab_size": 4, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    assert internals.tied_weights(model) == {"lm_head.weight": "transformer.wte.weight"}
    model.transformer.wpe.weight = torch.nn.Parameter(torch.zeros(1024, 4))
    internals.initialise_again(model)
    assert model.transformer.wpe.weight.any()


def test_use_default_values():
    config = AutoencoderKL().config
    assert "latent_channels" in config["_use_default_values"]
    changed = internals.override_config(config, {"latent_channels": 2})
    assert AutoencoderKL.from_config(changed).config.latent_channels == 2
