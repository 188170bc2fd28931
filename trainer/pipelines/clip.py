"""A stock `CLIPModel` or `SiglipModel`: an image tower, a text tower and a temperature."""

from collections.abc import Sequence

import torch

from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.pipelines.with_processor import ModelWithProcessor


class Clip(ModelWithProcessor):
    description = "a CLIP model, such as pipeline=clip"
    model_name = "clip"
    options = ("random_weights",)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if (kind := type(self.model).__name__) not in ("CLIPModel", "SiglipModel"):
            raise InputError(f"models.clip.path must be a CLIPModel or a SiglipModel: {self.spec.origin} is a {kind}.")
        self.is_siglip = kind == "SiglipModel"
        side, data = self.model.config.vision_config.image_size, config.data
        if data.buckets or data.trained_resolutions != [side]:
            raise InputError(f"{self.spec.origin} takes square images of one size. Set only data.resolution={side}.")
        self.max_tokens: int = self.model.config.text_config.max_position_embeddings
        images = self.processor.image_processor
        levels = (images.image_mean, images.image_std) if images.do_normalize else (0.0, 1.0)
        self._mean, self._std = (torch.tensor(level).reshape(-1, 1, 1) for level in levels)

    def normalised(self, pixels: torch.Tensor) -> torch.Tensor:
        """From -1 to 1, to what the image tower takes."""
        return ((pixels + 1) / 2 - self._mean) / self._std

    def tokenize(self, captions: Sequence[str]) -> torch.Tensor:
        """With no mask: CLIP is causal and pools at the end token, and SigLIP was trained to read the padding."""
        length = {"padding": "max_length", "padding_side": "right", "truncation": True, "max_length": self.max_tokens}
        tokenizer = self.processor.tokenizer
        return tokenizer(list(captions), **length, split_special_tokens=True, return_tensors="pt").input_ids

    def is_too_long(self, caption: str) -> bool:
        tokens = self.processor.tokenizer(caption, split_special_tokens=True, verbose=False).input_ids
        return len(tokens) > self.max_tokens


class TinyClip(Clip):
    real_command = "+experiment=clip pipeline=clip data.path=<folder of captioned images>"
