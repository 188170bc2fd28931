"""The tiny stock models of `pipeline=clip_mini` and `pipeline=chat_mini`. `recipe` saves them."""

from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from trainer.data import shapes

_SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_SIDE, _PATCH = 32, 16
_VISION = _SIZES | {"image_size": _SIDE, "patch_size": _PATCH}
CHAT_TEMPLATE = (
    "<|start|>{% for message in messages %}<|{{ message.role }}|>{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def _image_processor() -> Any:
    return transformers.CLIPImageProcessorPil(size={"shortest_edge": _SIDE}, crop_size=_SIDE)


def _token_ids(tokenizer: Any) -> dict[str, int]:
    ids = {key: getattr(tokenizer, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    return ids | {"vocab_size": len(tokenizer)}


def save_clip(folder: Path, tokenizer: Any) -> None:
    """With no weights: the demo starts from random towers."""
    text = _SIZES | _token_ids(tokenizer) | {"max_position_embeddings": tokenizer.model_max_length}
    config = transformers.CLIPConfig(text_config=text, vision_config=_VISION, projection_dim=32)
    config.architectures = ["CLIPModel"]
    config.save_pretrained(folder)
    transformers.CLIPProcessor(_image_processor(), tokenizer).save_pretrained(folder)


def _chat_tokenizer() -> Any:
    """Byte-level, so that it takes any text, with one token for each word of the demo."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    specials = ["<|pad|>", "<|start|>", "<|end|>", "<|system|>", "<|user|>", "<|assistant|>", "<image>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    texts = [message["content"] for messages, _ in shapes.chats("chat") for message in messages]
    learner = trainers.BpeTrainer(special_tokens=specials, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts, learner)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<|pad|>", bos_token="<|start|>", eos_token="<|end|>"
    )


def save_chat_model(folder: Path) -> None:
    """A LLaVA with random weights."""
    torch.manual_seed(0)
    processor = transformers.LlavaProcessor(
        *(_image_processor(), _chat_tokenizer(), _PATCH, "default", CHAT_TEMPLATE), num_additional_image_tokens=1
    )
    # The usual 0.02 is for wide models. At this width, training stalls with it.
    text = _SIZES | _token_ids(processor.tokenizer) | {"initializer_range": 0.08, "tie_word_embeddings": True}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**_VISION),
        text_config=transformers.LlamaConfig(**text),
        image_token_index=processor.image_token_id,
        image_seq_length=(_SIDE // _PATCH) ** 2,
        vision_feature_layer=-1,
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    processor.save_pretrained(folder)
