"""Scores the export of a `clip` or `vlm_chat` run on held-out shapes, with stock transformers and PEFT."""

import argparse
import re
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForImageTextToText, AutoProcessor, CLIPModel

from trainer.data import shapes

_SIDE, _MOST_TOKENS = 64, 16
_KNOWN_WORDS = {*shapes.COLOURS, *shapes.KINDS}


def retrieval(folder: Path) -> None:
    model, processor = CLIPModel.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    held_out = shapes.collection("held_out")
    captions = sorted({shape.caption for shape in held_out})
    images = [shape.draw(32) for shape in held_out]
    inputs = processor(text=captions, images=images, padding="max_length", return_tensors="pt")
    logits = model(**inputs).logits_per_image
    is_pair = torch.tensor([[shape.caption == caption for caption in captions] for shape in held_out]).float()
    print(f"{len(held_out)} images, {len(captions)} captions, chance {is_pair.mean():.1%}")
    print(f"image to text, top 1: {is_pair.gather(1, logits.argmax(1, keepdim=True)).mean():.1%}")
    print(f"text to image, precision at 10: {is_pair.gather(0, logits.topk(10, dim=0).indices).mean():.1%}")


def _answer(model: Any, processor: Any, chat: shapes.Chat) -> str:
    """To the last question."""
    turns, shown = chat
    messages: Any = [{"role": t["role"], "content": [{"type": "text", "text": t["content"]}]} for t in turns[:-1]]
    messages[0]["content"][:0] = [{"type": "image", "image": shape.draw(_SIDE)} for shape in shown]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(messages, **options)
    written = model.generate(**inputs, do_sample=False, max_new_tokens=_MOST_TOKENS)[0, inputs["input_ids"].shape[1] :]
    return processor.decode(written, skip_special_tokens=True).strip()


def _named(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower())) & _KNOWN_WORDS


def answers(label: str, model: Any, processor: Any, rows: int, *, verbose: bool) -> None:
    chats = shapes.chats("chat_held_out")[:rows]
    results = [(len(chat[1]), chat[0][-1]["content"], _answer(model, processor, chat)) for chat in chats]
    for (turns, shown), (_, wanted, given) in zip(chats, results, strict=True) if verbose else ():
        print(f"{label}: {[shape.caption for shape in shown]} {turns[-2]['content']} {given!r} (wanted {wanted!r})")
    for images in range(3):
        own = [(wanted, given) for count, wanted, given in results if count == images]
        exact, named = sum(w == g for w, g in own), sum(_named(w) <= _named(g) for w, g in own)
        print(f"{label}, {images} image(s): of {len(own)} answers, {exact} are exact and {named} have the right words")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path)
    parser.add_argument("--base", help="for a LoRA: its base model, which is scored first")
    parser.add_argument("--rows", type=int, default=240)
    options = parser.parse_args()
    if (options.export / "clip").is_dir():
        retrieval(options.export / "clip")
        return
    folder = options.export / ("vlm_lora" if options.base else "vlm")
    processor = AutoProcessor.from_pretrained(folder)
    model = AutoModelForImageTextToText.from_pretrained(options.base or folder, dtype=torch.float32)
    if options.base:
        answers("before", model, processor, options.rows, verbose=True)
        model = PeftModel.from_pretrained(model, folder)
    answers("after", model, processor, options.rows, verbose=bool(options.base))


if __name__ == "__main__":
    with torch.no_grad():
        main()
