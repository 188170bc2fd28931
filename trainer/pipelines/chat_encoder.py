"""Turns conversations into a model's inputs with its own processor and chat template, and finds the answers in them."""

import copy
import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch.nn.functional import pad

from trainer.data.conversations import Conversation
from trainer.data.loader import Batch
from trainer.data.sources.messages import BadRow, Message

IS_ANSWER = "is_answer"
_PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", IS_ANSWER)
_ESCAPE = "<|escaped text|>"
_BLANK_SIZE = 64, 64
_BLANK_MESSAGES = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "?"}]}]
Span = tuple[int, int]


class ChatEncoder:
    def __init__(self, processor: Any) -> None:
        self._processor = copy.deepcopy(processor)
        self._tokenizer = tokenizer = self._processor.tokenizer
        # Text that spells a special token is replaced by a token of our own, and then by its plain tokens.
        tokenizer.add_tokens([_ESCAPE], special_tokens=True)
        self._escape_id = tokenizer.convert_tokens_to_ids(_ESCAPE)
        specials = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, sorted(specials, key=len, reverse=True))))
        self._pad_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        self._image_lengths: dict[tuple[int, int], int] = {}

    def encode(self, conversation: Conversation) -> Batch:
        """A batch of one row. A conversation with no answers ends in the prompt for one."""
        return self._encode(conversation.messages, conversation.answers, conversation.images())

    def _encode(self, messages: list[Message], answers: Sequence[int], images: list[Image.Image]) -> Batch:
        messages, escaped = self._escaped(messages)
        text, spans = self._render(messages, answers)
        has_start = bool(self._tokenizer.bos_token) and text.startswith(self._tokenizer.bos_token)
        options = {"return_offsets_mapping": True, "return_text_replacement_offsets": True, "return_tensors": "pt"}
        row = dict(
            self._processor(
                text=[text], images=[images] if images else None, add_special_tokens=not has_start, **options
            )
        )
        expansions = (row.pop("text_replacement_offsets", None) or [[]])[0]
        if len(expansions) != len(images):
            raise BadRow(f"the processor has placed {len(expansions)} of its {len(images)} image(s)")
        starts, ends = row.pop("offset_mapping").unbind(-1)
        row[IS_ANSWER] = torch.zeros_like(row["input_ids"], dtype=torch.bool)
        for start, end in spans:  # the processor has put many tokens in the place of each image before the answer
            shift = sum(len(each["replacement"]) - len(each["text"]) for each in expansions if each["span"][1] <= start)
            row[IS_ANSWER] |= (ends > start + shift) & (starts < end + shift)
        return self._unescaped(row, escaped) if escaped else row

    def _escaped(self, messages: list[Message]) -> tuple[list[Message], list[str]]:
        messages, found = copy.deepcopy(messages), []
        for part in (part for message in messages for part in message["content"] if part["type"] == "text"):
            found += self._special.findall(part["text"])
            part["text"] = self._special.sub(_ESCAPE, part["text"])
        return messages, found

    def _unescaped(self, row: Batch, escaped: list[str]) -> Batch:
        plain = self._tokenizer(escaped, add_special_tokens=False, split_special_tokens=True).input_ids
        is_escape = row["input_ids"][0] == self._escape_id
        if is_escape.sum() != len(escaped):
            raise BadRow("the chat template drops or repeats a part of its text")
        repeats = torch.ones(len(is_escape), dtype=torch.long).masked_scatter(
            is_escape, torch.tensor([*map(len, plain)])
        )
        row |= {key: row[key].repeat_interleave(repeats, dim=1) for key in _PER_TOKEN if key in row}
        row["input_ids"][0, is_escape.repeat_interleave(repeats)] = torch.tensor([id_ for ids in plain for id_ in ids])
        return row

    def _render(self, messages: list[Message], answers: Sequence[int]) -> tuple[str, list[Span]]:
        """An answer is what follows the template's prompt for it, up to and with the token that ends the turn."""

        def render(count: int, *, prompt: bool) -> str:
            try:
                return self._processor.apply_chat_template(messages[:count], add_generation_prompt=prompt)
            except Exception as error:  # a template is a program
                raise BadRow(f"the chat template refuses it: {error}") from None

        text, spans = render(len(messages), prompt=not answers), []
        for at in answers:
            before = render(at, prompt=True)
            through = (text if at + 1 == len(messages) else render(at + 1, prompt=False)).rstrip()
            if not (text.startswith(through) and through.startswith(before) and through != before):
                raise BadRow(f"the chat template rewrites earlier turns, so message {at + 1} cannot be found in it")
            spans.append((len(before), len(through)))
        return text, spans

    def ends_answers(self) -> bool:
        """Whether the template closes an answer with a special token, at which generation can stop."""
        answer = {"role": "assistant", "content": [{"type": "text", "text": "yes"}]}
        text, [(start, end)] = self._render([*_BLANK_MESSAGES, answer], [1])
        return bool(self._special.search(text[start:end]))

    def measure(self, conversation: Conversation, max_tokens: int) -> int:
        """Its tokens, without decoding an image. The count is exact only where it is near `max_tokens`."""
        messages, escaped = self._escaped(conversation.messages)
        text, sizes = (
            self._render(messages, conversation.answers)[0],
            [(r.facts[0].width, r.facts[0].height) for r in conversation.records],
        )
        if (token := getattr(self._processor, "image_token", None)) and text.count(token) != len(sizes):
            raise BadRow(f"the chat template gives it {text.count(token)} place(s) for its {len(sizes)} image(s)")
        pieces = self._tokenizer([text], verbose=False).input_ids
        pieces += (
            self._tokenizer(escaped, add_special_tokens=False, split_special_tokens=True).input_ids if escaped else []
        )
        words = sum(map(len, pieces)) - len(escaped)
        # Each new size costs a call of the image processor, and photos come in thousands of sizes.
        length = words + sum(self._image_length((_rounded(width), _rounded(height))) for width, height in sizes)
        if length > max_tokens // 2:
            length = words + sum(map(self._image_length, sizes))
        if length > max_tokens:
            raise BadRow(f"it has {length} tokens, and task.max_tokens is {max_tokens}")
        return length

    def _image_length(self, size: tuple[int, int]) -> int:
        """The tokens that the processor adds to an image's placeholder."""
        if size not in self._image_lengths:
            try:
                row = self._encode(_BLANK_MESSAGES, (), [Image.new("RGB", size, "white")])
            except ValueError as error:
                raise BadRow(f"the processor refuses its image: {error}") from None
            text = self._render(_BLANK_MESSAGES, ())[0]
            self._image_lengths[size] = row["input_ids"].shape[1] - len(self._tokenizer(text).input_ids)
        return self._image_lengths[size]

    @functools.cached_property
    def blank(self) -> Batch:
        """A row with a white image and no answer."""
        return self._encode(_BLANK_MESSAGES, (), [Image.new("RGB", _BLANK_SIZE, "white")])

    def join(self, rows: Sequence[Batch], *, pad_left: bool = False) -> Batch:
        """One batch. With no image it gets `blank` as a last row, since all ranks must call the vision tower."""
        image_keys = [key for key in self.blank if key not in _PER_TOKEN]
        rows = rows if any(image_keys[0] in row for row in rows) else [*rows, self.blank]
        batch = {key: _concatenated([row[key] for row in rows if key in row]) for key in image_keys}
        length = max(row["input_ids"].shape[1] for row in rows)
        for key in filter(self.blank.__contains__, _PER_TOKEN):
            values = [row.get(key, torch.zeros_like(row["input_ids"])) for row in rows]
            margins = [(length - v.shape[1], 0) if pad_left else (0, length - v.shape[1]) for v in values]
            filler = self._pad_id if key == "input_ids" else 0
            batch[key] = torch.cat([pad(v, margin, value=filler) for v, margin in zip(values, margins, strict=True)])
        return batch


def _rounded(side: int) -> int:
    """To a power of the square root of two."""
    return round(2 ** (round(2 * math.log2(side)) / 2))


def _concatenated(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Along the first dimension. The others are padded with zeros, as processors pad images and tiles."""
    shape = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
    joined = tensors[0].new_zeros([sum(map(len, tensors)), *shape])
    for place, tensor in zip(joined.split(list(map(len, tensors))), tensors, strict=True):
        place[tuple(map(slice, tensor.shape))] = tensor
    return joined
