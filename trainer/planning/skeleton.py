"""Models' folders with no weights, from their published architectures, for planning without a download."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from trainer.families.base import Pipeline
from trainer.families.components import Component, vae
from trainer.families.settings import PipelineConfig
from trainer.models.pretrained import library_class
from trainer.models.settings import ModelConfig
from trainer.targets import find_class

_DINOV2_BASE = {"model_type": "dinov2", "architectures": ["Dinov2Model"], "image_size": 518, "patch_size": 14}
_MODEL_CONFIGS = {
    "facebook/dinov2-base": _DINOV2_BASE,
    "stabilityai/sd-vae-ft-mse": {"_class_name": "AutoencoderKL", **vae(4)[2]},
}
"""Of models that are in no pipeline. Of any other, `plan` downloads the config."""
_CHAT_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>")


def use_skeletons(options: PipelineConfig, models: Iterable[ModelConfig], folder: Path) -> None:
    """Points the paths whose architectures are known at skeletons in `folder`."""
    family: Any = find_class("pipeline._target_", options._target_, Pipeline)
    path = Path(options.path or "").expanduser()
    architecture = None if path.exists() else family.published.get(options.path)
    if path.is_file() and family.published:
        family.check_single_file(path)
        architecture = next(iter(family.published.values()))
    if architecture:
        write_skeleton(family, architecture, folder)
        options.path, options.revision, options.config_path = str(folder), None, None
    for model in models:
        if model.path and model.path in _MODEL_CONFIGS and not Path(model.path).exists():
            home = folder / model.path
            home.mkdir(parents=True, exist_ok=True)
            (home / "config.json").write_text(json.dumps(_MODEL_CONFIGS[model.path]))
            model.path = str(home)


def write_skeleton(family: Any, components: Mapping[str, Component], folder: Path) -> None:
    """A diffusers folder whose tokenizers have the right length, but not the real words."""
    index: dict[str, Any] = {"_class_name": family.stock_class}
    for name, (library, class_name, options) in components.items():
        index[name] = [library, class_name]
        (folder / name).mkdir(parents=True, exist_ok=True)
        added: dict[str, Any] = {"_class_name": class_name} if library == "diffusers" else {}
        if name.startswith("text_encoder"):
            tokenizer = _clip_tokenizer() if class_name.startswith(("CLIP", "T5")) else _chat_tokenizer()
            index[name.replace("text_encoder", "tokenizer")] = ["transformers", type(tokenizer).__name__]
            tokenizer.save_pretrained(folder / name.replace("text_encoder", "tokenizer"))
            if "vision_config" in options:
                added["image_token_id"] = tokenizer.convert_tokens_to_ids("<|image_pad|>")
        (folder / name / "config.json").write_text(json.dumps(options | added))
    scheduler = "DDPMScheduler" if "unet" in components else "FlowMatchEulerDiscreteScheduler"
    library_class("diffusers", scheduler)().save_pretrained(folder / "scheduler")
    index["scheduler"] = ["diffusers", scheduler]
    (folder / "model_index.json").write_text(json.dumps(index))
    family.finish_skeleton(folder)


def _clip_tokenizer() -> Any:
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import CLIPTokenizer

    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    return CLIPTokenizer(vocab={token: at for at, token in enumerate(tokens)}, merges=[], model_max_length=77)


def _chat_tokenizer() -> Any:
    """A token for each word, so that a template takes about as much of a prompt as it really does."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"word": 0}, unk_token="word"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.add_special_tokens(list(_CHAT_TOKENS))
    template = "<|im_start|>user {{ messages[0].content }}<|im_end|>"
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token=_CHAT_TOKENS[0], chat_template=template)
