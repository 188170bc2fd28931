"""A stock image-text-to-text model: its processor and chat template turn conversations into inputs and answers."""

import copy
import functools
import inspect
import itertools
import math
import re
import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL import Image
from torch.nn.functional import pad

from trainer.data.conversations import Conversation
from trainer.data.loader import Batch
from trainer.data.records import BadRow
from trainer.errors import InputError
from trainer.families.chat_template import ChatTemplate, any_of
from trainer.families.processors import ModelWithProcessor
from trainer.models.weights import read_json
from trainer.torch_internals import tree_map_only

IS_ANSWER = "is_answer"
_PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", IS_ANSWER)
_OF_MEDIA = re.compile(r"image|img|video|audio|vision|row_\d", re.IGNORECASE)
_BLANK_SIZE = 64, 64
_BLANK = Conversation("", [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "?"}]}], ())


class ChatEncoder:
    def __init__(self, processor: Any) -> None:
        self._processor = copy.deepcopy(processor)
        self._tokenizer = tokenizer = self._processor.tokenizer
        self.template = ChatTemplate(self._processor)
        self._pad_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        self._image_lengths: dict[tuple[int, int], int] = {}
        # Text that spells a framing token is replaced by a token of our own, and then by its plain tokens.
        self._spellings: dict[int, list[int]] = {}
        self._escapes = {token: f"<{uuid.uuid4().hex}>" for token in self._framing_tokens()}
        self._framing = any_of(set(self._escapes))
        tokenizer.add_tokens(list(self._escapes.values()), special_tokens=True)
        for token, escape in self._escapes.items():
            plain = tokenizer(token, add_special_tokens=False, split_special_tokens=True).input_ids
            self._spellings[tokenizer.convert_tokens_to_ids(escape)] = plain

    def _framing_tokens(self) -> set[str]:
        """The special tokens around turns and images. Rows may use the others, such as those of boxes."""
        tokenizer = self._tokenizer
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        if tokenizer.sanitize_control_tokens:  # the model's makers have asked for all of them to stay text
            return special
        question = self._process(self.template.render(_BLANK), [Image.new("RGB", _BLANK_SIZE)])
        of_images = set(tokenizer.convert_ids_to_tokens(question["input_ids"][0]))
        named = {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token}
        named |= {*self._processor.all_special_multimodal_tokens, *filter(_OF_MEDIA.search, special)}
        return special & (self.template.turn_tokens | of_images | named)

    def _blank_inputs(self, size: tuple[int, int]) -> tuple[str, list[Image.Image]]:
        return self.template.render(_BLANK, prompt=True), [Image.new("RGB", size, "white")]

    def encode(self, conversation: Conversation) -> Batch:
        """A batch of one row. A conversation with no answers ends in the prompt for one."""
        text, spans = self.template.with_answers(self._escaped(conversation))
        return self._unescaped(self._process(text, conversation.images(), spans))

    def _adds_start(self, text: str) -> bool:
        return not (self._tokenizer.bos_token and text.startswith(self._tokenizer.bos_token))

    def _process(self, text: str, images: list[Image.Image], spans: Sequence[tuple[int, int]] = ()) -> Batch:
        options = {"return_offsets_mapping": True, "return_text_replacement_offsets": True, "return_tensors": "pt"}
        row = dict(
            self._processor(
                text=[text], images=[images] if images else None, add_special_tokens=self._adds_start(text), **options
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
        return row

    def _escaped(self, conversation: Conversation) -> Conversation:
        escape = functools.partial(self._framing.sub, lambda match: self._escapes[match[0]])
        messages, options = tree_map_only(str, escape, (conversation.messages, conversation.options))
        return replace(conversation, messages=messages, options=options)

    def _unescaped(self, row: Batch) -> Batch:
        ids = row["input_ids"][0].tolist()
        if self._spellings.keys().isdisjoint(ids):
            return row
        spelt = [self._spellings.get(id_, [id_]) for id_ in ids]
        repeats = torch.tensor(list(map(len, spelt)))
        row |= {key: row[key].repeat_interleave(repeats, dim=1) for key in _PER_TOKEN if key in row}
        return row | {"input_ids": torch.tensor([[id_ for plain in spelt for id_ in plain]])}

    def _count(self, text: str) -> int:
        ids = self._tokenizer(text, add_special_tokens=self._adds_start(text), verbose=False).input_ids
        return sum(len(self._spellings.get(id_, [id_])) for id_ in ids)

    def measure(self, conversation: Conversation, max_tokens: int) -> int:
        """Checks it and counts its tokens, without decoding an image. The count is exact only near `max_tokens`."""
        text = self.template.checked(self._escaped(conversation))
        sizes = [record.info[0].size for record in conversation.records]
        if (token := getattr(self._processor, "image_token", None)) and text.count(token) != len(sizes):
            raise BadRow(f"the chat template gives it {text.count(token)} place(s) for its {len(sizes)} image(s)")
        if getattr(self._processor, "reorder_tool_results_in_template_order", False):
            _check_order_of_images(conversation)
        words = self._count(text)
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
            text, images = self._blank_inputs(size)
            try:
                row = self._process(text, images)
            except ValueError as error:
                raise BadRow(f"the processor refuses its image: {error}") from None
            self._image_lengths[size] = row["input_ids"].shape[1] - self._count(text)
        return self._image_lengths[size]

    @functools.cached_property
    def blank(self) -> Batch:
        """A row with a white image and no answer."""
        return self._process(*self._blank_inputs(_BLANK_SIZE))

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


def _check_order_of_images(conversation: Conversation) -> None:
    """For a template that sorts the results of tools by their calls, which would part images from their places."""
    for role, messages in itertools.groupby(conversation.messages, lambda message: message["role"]):
        shown = sum(any(part["type"] == "image" for part in message["content"]) for message in messages)
        if role == "tool" and shown > 1:
            raise BadRow("the chat template reorders the results of tools, and several of them have images")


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


class ChatModel(ModelWithProcessor):
    description = "an image-text-to-text model, such as pipeline=chat"
    model_name = "vlm"
    options = ("processor_args",)

    def finish_open(self) -> None:
        super().finish_open()
        origin, inputs = self.spec.origin, inspect.signature(self.model.forward).parameters
        if self.model.config.is_encoder_decoder or "logits_to_keep" not in inputs or "cross_attention_mask" in inputs:
            raise InputError(f"{origin} is a {type(self.model).__name__}, not a decoder that reads images as tokens.")
        if not self.processor.chat_template:
            raise InputError(f"{origin} has no chat template. Set pipeline.processor_args.chat_template.")
        try:
            self.encoder = ChatEncoder(self.processor)
            self._ends_answers = self.encoder.template.ends_answers()
        except (BadRow, ValueError, TypeError, KeyError) as error:
            raise InputError(f"The processor of {origin} cannot encode a simple conversation: {error}") from None
        self.context_length: int | None = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        file = self.spec.folder / "generation_config.json"  # a model that is built from its config has not read it
        stated, tokenizer = read_json(file) if file.is_file() else {}, self.processor.tokenizer
        self.stop_tokens = {key: stated.get(key, getattr(tokenizer, key)) for key in ("eos_token_id", "pad_token_id")}

    def warnings(self) -> list[str]:
        endless = (
            "The chat template puts no end token after an answer, so the model does not learn to stop. "
            "Give it one in pipeline.processor_args.chat_template."
        )
        return [*super().warnings(), *[endless] * (not self._ends_answers)]


class TinyChatModel(ChatModel):
    bundled_models = ("vlm",)
    real_command = "+experiment=vlm_chat pipeline=chat data.path=<file of conversations>"
