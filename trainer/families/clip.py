"""A stock `CLIPModel` or `SiglipModel`: an image tower, a text tower and a temperature."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from trainer.data.example import Example
from trainer.errors import InputError
from trainer.families import processors
from trainer.families.processors import ModelWithProcessor
from trainer.models.new_modules import RandomWeightsSpec
from trainer.models.pretrained import LoadableSpec, TransformersSpec


class _NewSiglip(RandomWeightsSpec):
    """Starts as in the paper, since nearly all pairs are negatives. transformers leaves zeros to be loaded over."""

    def construct(self) -> Any:
        model: Any = super().construct()
        torch.nn.init.constant_(model.logit_scale, math.log(10))
        torch.nn.init.constant_(model.logit_bias, -10)
        return model


class Clip(ModelWithProcessor):
    description = "a CLIP model, such as pipeline=clip"
    model_name = "clip"
    options = ("random_weights",)

    def finish_open(self) -> None:
        super().finish_open()
        if (kind := type(self.model).__name__) not in ("CLIPModel", "SiglipModel"):
            raise InputError(f"models.clip.path must be a CLIPModel or a SiglipModel: {self.spec.origin} is a {kind}.")
        self.is_siglip = kind == "SiglipModel"
        side, data = self.model.config.vision_config.image_size, self.config.data
        if data.buckets or data.trained_resolutions != [side]:
            raise InputError(f"{self.spec.origin} takes square images of one size. Set only data.resolution={side}.")
        if not processors.gives_squares_of(self.processor.image_processor, side):
            raise InputError(
                f"The image processor of {self.spec.origin} does not give the {side}x{side} images that its model "
                "takes. Mend its size and crop_size."
            )
        positions = self.model.config.text_config.max_position_embeddings
        self.max_tokens: int = min(positions, self.processor.tokenizer.model_max_length)

    def base_spec(self, name: str, arguments: dict[str, Any] | None = None) -> LoadableSpec:
        spec = super().base_spec(name, arguments)
        if name == self.model_name and self.config.pipeline.random_weights and isinstance(spec, TransformersSpec):
            return (_NewSiglip if spec.class_name == "SiglipModel" else RandomWeightsSpec).like(spec)
        return spec

    def pixel_values(self, example: Example) -> torch.Tensor:
        return processors.pixel_values(self.processor.image_processor, example, self.config.data)

    def tokenize(self, captions: Sequence[str]) -> torch.Tensor:
        """With no mask: CLIP is causal and pools at the end token, and SigLIP was trained to read the padding."""
        side = self.processor.tokenizer.padding_side if self.is_siglip else "right"
        length = {"padding": "max_length", "padding_side": side, "truncation": True, "max_length": self.max_tokens}
        return torch.tensor([self._ids(caption, **length) for caption in captions])

    def is_too_long(self, caption: str) -> bool:
        return len(self._ids(caption, verbose=False)) > self.max_tokens

    def _ids(self, caption: str, **options: Any) -> list[int]:
        tokenizer = self.processor.tokenizer
        return tokenizer(caption, **processors.caption_options(tokenizer, caption), **options).input_ids


class TinyClip(Clip):
    bundled_models = ("clip",)
    real_command = "+experiment=clip pipeline=clip data.path=<folder of captioned images>"
