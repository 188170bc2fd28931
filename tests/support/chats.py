"""Conversations, tiny stock chat models, and their loss in plain PyTorch. Nothing here imports from `trainer`."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

BUNDLED = Path(__file__).parents[2] / "trainer" / "demo" / "vlm"
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
# Like SmolVLM's: plain words for the roles, a space that joins the answer's first token, and a line break at the end.
PLAIN_TEMPLATE = (
    "<|start|>{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}<|end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def turn(role, *parts):
    """A part is text, or the `Path` of an image."""
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "path": str(p)} for p in parts]
    return {"role": role, "content": content}


def write_chats(folder, count=13):
    """Over half have no image, and the others one or two of different sizes. Returns them with absolute paths."""
    folder.mkdir(parents=True, exist_ok=True)
    random, chats = np.random.RandomState(0), []

    def image(name):
        Image.fromarray(random.randint(0, 256, (*random.randint(20, 70, 2), 3), dtype=np.uint8)).save(folder / name)
        return folder / name

    for index in range(count):
        answer = turn("assistant", " ".join(["a red circle", "blue", "a cross"][: 1 + index % 3]))
        if index % 4 == 1:
            chats.append([turn("user", image(f"{index}.png"), "What is this?"), answer])
        elif index % 6 == 2:
            first = [turn("system", "Look."), turn("user", image(f"{index}.png"), "What colour is it?"), answer]
            chats.append([*first, turn("user", "And", image(f"{index}b.png"), "?"), turn("assistant", "green")])
        else:
            chats.append([turn("user", f"Name shape {index}."), answer])
    lines = [json.dumps({"messages": chat}).replace(f"{folder}/", "") for chat in chats]
    (folder / "chats.jsonl").write_text("\n".join(lines))
    return chats


def encoded(processor, chat):
    """Labels come from the lengths of the tokenised starts of the conversation."""

    def inputs(messages, **options):
        return processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt", **options)

    whole = inputs(chat)
    ids, labels = whole["input_ids"][0], torch.full_like(whole["input_ids"], -100)
    for at in (at for at, message in enumerate(chat) if message["role"] == "assistant"):
        start = inputs(chat[:at], add_generation_prompt=True)["input_ids"].shape[1]
        end = ids.tolist().index(processor.tokenizer.eos_token_id, start) + 1
        labels[0, start:end] = ids[start:end]
    return dict(whole) | {"labels": labels}


def mean_loss(model, rows):
    """Each conversation runs alone, with no padding."""
    counts = [(row["labels"] != -100).sum() for row in rows]
    return sum(model(**row).loss * count for row, count in zip(rows, counts, strict=True)) / sum(counts)


def _tokenizer(**named):
    return transformers.AutoTokenizer.from_pretrained(BUNDLED, extra_special_tokens=named)


def _text(tokenizer):
    ids = {key: getattr(tokenizer, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    return SIZES | ids | {"vocab_size": len(tokenizer), "num_key_value_heads": 2}


def idefics3():
    """SmolVLM's classes. An image is split into tiles by its shape."""
    tokenizer = _tokenizer()
    images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 48}, max_image_size={"longest_edge": 16})
    processor = transformers.Idefics3Processor(images, tokenizer, 1, PLAIN_TEMPLATE.replace("IMAGE", "<image>"))
    config = transformers.Idefics3Config(
        vision_config=SIZES | {"image_size": 16, "patch_size": 8},
        text_config=_text(tokenizer) | {"model_type": "llama"},
        image_token_id=processor.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    return transformers.Idefics3ForConditionalGeneration(config), processor


def llava_next():
    tokenizer, grids = _tokenizer(), [[16, 32], [32, 16], [48, 48]]
    images = transformers.LlavaNextImageProcessorPil(
        size={"shortest_edge": 16}, crop_size=16, image_grid_pinpoints=grids
    )
    template = PLAIN_TEMPLATE.replace("IMAGE", "<image>")
    processor = transformers.LlavaNextProcessor(
        images, tokenizer, 8, "default", template, num_additional_image_tokens=1
    )
    config = transformers.LlavaNextConfig(
        vision_config=transformers.CLIPVisionConfig(**SIZES, image_size=16, patch_size=8),
        text_config=transformers.LlamaConfig(**_text(tokenizer)),
        image_token_index=processor.image_token_id,
        image_grid_pinpoints=grids,
    )
    return transformers.LlavaNextForConditionalGeneration(config), processor


def gemma3():
    """An image's tokens attend to each other, by their `token_type_ids`."""
    tokenizer = _tokenizer(boi_token="<boi>", eoi_token="<eoi>", image_token="<image>")
    images = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    processor = transformers.Gemma3Processor(images, tokenizer, PLAIN_TEMPLATE.replace("IMAGE", "<boi>"), 4)
    config = transformers.Gemma3Config(
        vision_config=SIZES | {"image_size": 16, "patch_size": 8, "vision_use_head": False},
        text_config=_text(tokenizer) | {"head_dim": 8},
        mm_tokens_per_image=4,
        **{f"{name}_token_index": getattr(tokenizer, f"{name}_token_id") for name in ("boi", "eoi", "image")},
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)  # it starts at zero
    return model, processor


class QwenWithoutVideo(transformers.Qwen2VLProcessor):
    """The video processor needs torchvision."""

    def __init__(self, image_processor=None, tokenizer=None, chat_template=None, **_):
        self.image_token, self.image_token_id = tokenizer.image_token, tokenizer.image_token_id
        transformers.ProcessorMixin.__init__(self, image_processor, tokenizer, chat_template=chat_template)


def qwen2_vl():
    """The patches of all images are one sequence, and a token's position has three axes."""
    tokenizer = _tokenizer(image_token="<image>", vision_start_token="<boi>", video_token="<video>")
    images = transformers.Qwen2VLImageProcessorPil(patch_size=8)
    processor = QwenWithoutVideo(images, tokenizer, PLAIN_TEMPLATE.replace("IMAGE", "<boi><image>"))
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    config = transformers.Qwen2VLConfig(
        vision_config={"depth": 2, "embed_dim": 16, "hidden_size": 16, "num_heads": 2, "patch_size": 8},
        text_config=_text(tokenizer) | {"rope_parameters": rope, "initializer_range": 0.2},
        **{f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("image", "video", "vision_start")},
    )
    return transformers.Qwen2VLForConditionalGeneration(config), processor


def save(build, folder):
    torch.manual_seed(0)
    for part in build():
        part.save_pretrained(folder)
    return folder
