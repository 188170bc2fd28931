"""Qwen-Image-Edit: the text encoder also sees a source image, whose latents follow the noisy ones as more tokens."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_plus as stock_module
from transformers import Qwen2VLImageProcessorPil
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl

from trainer.data.cache import CacheInput, Encoding
from trainer.data.example import Example
from trainer.data.image_dataset import ImageDataset
from trainer.data.images import to_images
from trainer.data.loader import Batch
from trainer.errors import InputError
from trainer.families.prompt_encoder import Edit, PromptEncoder, prefixed, unprefixed
from trainer.families.prompts import TemplateTokenizer
from trainer.families.qwen_image import ARCHITECTURE, QwenImage
from trainer.patching import replaced
from trainer.sharding.composite import Composite

_IMAGE_TOKEN = "<|image_pad|>"
_WITH_POSITIONS = """\
# Without mm_token_type_ids, which diffusers 0.43 leaves out, the text encoder gives the source 1-D positions
token_types = lambda model, inputs: {"mm_token_type_ids": (inputs["input_ids"] == model.config.image_token_id).int()}
pipe.text_encoder.register_forward_pre_hook(lambda m, args, kw: (args, token_types(m, kw) | kw), with_kwargs=True)"""


class EditEncoder(PromptEncoder):
    """A prompt is a caption with a source image, which is the example's conditioning image."""

    family: "QwenImageEdit"

    def inputs(self, caption: str | None) -> Batch:
        raise InputError("pipeline=qwen_image_edit needs a source image with each prompt, and this task gives none.")

    def inputs_for(self, caption: str | None, example: Example | None) -> Batch:
        if example is None:
            return self.inputs(caption)
        inputs: Batch = {}
        for model, entry in ("vae", self.source(example)), ("text_encoder", self.instruction(caption or "", example)):
            cache = self.family.caches.get(model)
            inputs |= prefixed("source" if model == "vae" else model, cache.read(entry.key) if cache else entry.load())
        return inputs

    def source(self, example: Example) -> CacheInput:
        """What the VAE is given."""
        view = f"{example.source_size} {example.flipped}" if example.source_size else example.key
        key, size = f"source {example.record.info[1].digest} {view}", example.source_size or example.size
        return CacheInput(key, example.record.name, lambda: {"pixels": _source_pixels(example)}, size)

    def instruction(self, caption: str, example: Example) -> CacheInput:
        """What the text encoder is given."""
        source = self.source(example)
        key = f"{source.key} {self.tokenizers['text_encoder'](caption).tolist()}"
        return CacheInput(key, f"'{caption}'", functools.partial(self._tokenize, caption, example), source.shape)

    def _tokenize(self, caption: str, example: Example) -> Batch:
        family, stock, [image] = self.family, self.family.stock, to_images(_source_pixels(example)[None])
        width, height = stock_module.calculate_dimensions(stock_module.CONDITION_IMAGE_SIZE, image.width / image.height)
        seen = family.image_processor(stock.image_processor.resize(image, height, width), return_tensors="pt")
        image_tokens = len(seen.pixel_values) // family.image_processor.merge_size**2
        ids = family.template_tokenizer(image_tokens)(caption)
        # The encoder would work its 3-D positions out from `mm_token_type_ids` with many waits for the device.
        is_image = (ids[None] == family.tokenizer.convert_tokens_to_ids(_IMAGE_TOKEN)).int()
        positions, _ = family.empty_encoder.model.get_rope_index(ids[None], is_image, seen.image_grid_thw)
        return {"ids": ids, "positions": positions[:, 0], "patches": seen.pixel_values, "grid": seen.image_grid_thw[0]}

    def run_encoder(self, encoder: str, models: Composite, batch: Batch) -> Batch:
        images = {"pixel_values": batch["patches"].flatten(0, 1), "image_grid_thw": batch["grid"]}
        images["position_ids"] = batch["positions"][..., : batch["ids"].shape[1]].transpose(0, 1)
        # `_tokenize` gives each image its number of tokens. transformers would count them again on the device, and
        # find none under `plan`, whose large tensors have no values.
        with replaced(modeling_qwen2_5_vl, "torch_compilable_check", lambda *_: None):
            return self.family.encode_text(models[encoder], encoder, batch["ids"], **images)

    def encode(self, models: Composite, batch: Batch) -> dict[str, Any]:
        codec = self.family.codec
        source = codec.scale(codec.encode(models, unprefixed("source", batch))["latent_mean"])
        return super().encode(models, batch) | {"source": source}


class QwenImageEdit(QwenImage):
    stock_class = "QwenImageEditPlusPipeline"
    edits_images = True
    prompt_encoder: EditEncoder
    published: ClassVar = {"Qwen/Qwen-Image-Edit-2509": ARCHITECTURE}

    @classmethod
    def finish_skeleton(cls, folder: Path) -> None:
        Qwen2VLImageProcessorPil().save_pretrained(folder / "processor")

    def make_prompt_encoder(self) -> EditEncoder:
        # The whole processor also holds one for video, which needs torchvision.
        self.image_processor = self.load("processor", Qwen2VLImageProcessorPil)
        self.empty_encoder: Any = self.bases["text_encoder"].build_empty()
        return EditEncoder(self)

    def template_tokenizer(self, image_tokens: int = 0) -> TemplateTokenizer:
        """The samples of a batch share the size of their sources, and so their number of image tokens."""
        image = f"Picture 1: <|vision_start|>{_IMAGE_TOKEN * image_tokens}<|vision_end|>"

        def template(caption: str) -> str:
            return self.stock.prompt_template_encode.format(image + caption.replace(_IMAGE_TOKEN, " "))

        length = self.stock.prompt_template_encode_start_idx + image_tokens + self.prompt_tokens
        return TemplateTokenizer(self.tokenizer, template, length)

    def encodings(
        self, datasets: Sequence[ImageDataset], prompts: Sequence[str], edits: Sequence[Edit] = ()
    ) -> list[Encoding]:
        vae, text = super().encodings(datasets, prompts)

        def images() -> Iterator[CacheInput]:
            return itertools.chain(vae.inputs(), (self.prompt_encoder.source(example) for _, example in edits))

        def instructions() -> Iterator[CacheInput]:
            return itertools.starmap(self.prompt_encoder.instruction, edits)

        settings = f"{text.settings} {self.image_processor.to_json_string()} 3-D positions"
        return [
            dataclasses.replace(vae, inputs=images),
            dataclasses.replace(text, settings=settings, inputs=instructions, obstacle=text.obstacle or vae.obstacle),
        ]

    def how_to_load(self, folder: Path, shown_as: str | None = None) -> str:
        return f"{super().how_to_load(folder, shown_as)}\n{_WITH_POSITIONS}"


def _source_pixels(example: Example) -> torch.Tensor:
    return dataclasses.replace(example).conditioning  # of a copy, or the example would keep them
