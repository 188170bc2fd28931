"""Captions to the keyword arguments of the denoiser, through a family's tokenizers and text encoders."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch

from trainer.data.cache import CacheInput
from trainer.data.example import Example
from trainer.data.image_dataset import ImageDataset
from trainer.data.loader import Batch
from trainer.families import new_tokens
from trainer.families.new_tokens import NewTokens
from trainer.families.prompts import UNPADDED, trim_prompts
from trainer.models.settings import NEW_TOKENS
from trainer.sharding.composite import Composite

if TYPE_CHECKING:
    from trainer.families.latent_diffusion import LatentDiffusion

Edit = tuple[str, Example]
"""A caption, and the example whose conditioning image it changes."""
_SHOWN_CHARACTERS = 60
_COMPILED_MULTIPLE = 64


class PromptEncoder:
    """The family says what to read of each text encoder (`encode_text`) and how to combine it (`join_prompts`)."""

    new_tokens: NewTokens | None = None

    def __init__(self, family: "LatentDiffusion") -> None:
        self.family = family
        self.tokenizers = {name: family.prompt_tokenizer(name) for name in family.text_encoders}
        config = family.config
        if NEW_TOKENS in config.models or any(getattr(config.pipeline, key) for key in new_tokens.OPTIONS):
            self.new_tokens = NewTokens(family, self.tokenizers)

    def inputs(self, caption: str | None) -> Batch:
        """For a task's `prepare`: each text encoder's ids or cached outputs. None is the unconditional prompt."""
        inputs: Batch = {}
        caches = self.family.caches
        for encoder, tokenizer in self.tokenizers.items():
            ids = tokenizer(caption or "")
            inputs |= prefixed(encoder, caches[encoder].read(str(ids.tolist())) if encoder in caches else {"ids": ids})
        return inputs

    def inputs_for(self, caption: str | None, example: Example | None) -> Batch:
        """As `inputs`. A family that edits images also reads the example's conditioning image."""
        return self.inputs(caption)

    def sample_inputs(self, caption: str | None, example: Example | None, *, is_negative: bool) -> Batch:
        """As `inputs_for`, but a negative prompt ignores `pipeline.clip_skip`, as in the stock pipelines."""
        inputs = self.inputs_for(caption, example)
        for encoder in self._skipping():
            if encoder not in self.family.caches:
                inputs |= prefixed(encoder, {"unskipped": torch.tensor(is_negative)})
            elif is_negative:
                inputs |= prefixed(encoder, self.family.caches[encoder].read(self._unskipped(encoder, caption).key))
        return inputs

    def _skipping(self) -> tuple[str, ...]:
        return self.family.clip_encoders if self.family.config.pipeline.clip_skip else ()

    def _unskipped(self, encoder: str, caption: str | None) -> CacheInput:
        ids = self.tokenizers[encoder](caption or "")
        inputs = {"ids": ids, "unskipped": torch.tensor(True)}
        return CacheInput(f"{ids.tolist()} unskipped", f"'{caption or ''}'", inputs.copy, shape="unskipped")

    def trim(self, batch: Batch) -> Batch:
        """For a task's `collate`: a batch of `inputs` without the padding that the denoiser would only mask."""
        family = self.family
        if not family.masks_prompts or family.config.backend.name == "xla":  # which compiles each shape
            return batch
        # Compiled blocks and CUDA graphs are made anew for each shape, so they get few.
        is_compiled = family.config.backend.cuda_graphs or any(model.compile for model in family.config.models.values())
        multiple = _COMPILED_MULTIPLE if is_compiled else family.prompt_multiple
        least = family.config.context_parallel  # each rank needs a token
        for encoder in self.tokenizers:
            batch = trim_prompts(batch, encoder, multiple, family.prompt_multiple, least)
        return batch

    def encode(self, models: Composite, batch: Batch) -> dict[str, Any]:
        """The `prompts` that `denoise` takes, from a batch of `inputs`."""
        encoded = {}
        for encoder in self.tokenizers:
            own = unprefixed(encoder, batch)
            encoded[encoder] = self.run_encoder(encoder, models, own) if "ids" in own else own
            if UNPADDED in own:
                encoded[encoder][UNPADDED] = own[UNPADDED]
        return self.family.join_prompts(encoded, batch)

    def run_encoder(self, encoder: str, models: Composite, batch: Batch) -> Batch:
        """Each chunk of a long caption is encoded as a prompt of its own."""
        ids, chunks = batch["ids"], self.tokenizers[encoder].chunks
        rows, options = ids.reshape(len(ids) * chunks, -1), {}
        if "unskipped" in batch:
            options["unskipped"] = batch["unskipped"][:, None].expand(-1, chunks).flatten()
        with self.new_tokens.embedded(models, encoder, rows) if self.new_tokens else nullcontext(rows) as known_ids:
            outputs = self.family.encode_text(models[encoder], encoder, known_ids, **options)
        by_chunk = {key: value.unflatten(0, (len(ids), chunks)) for key, value in outputs.items()}
        return {key: value[:, 0] if key == "pooled" else value.flatten(1, 2) for key, value in by_chunk.items()}

    def longest(self, captions: Sequence[str]) -> int:
        """In tokens."""
        return max(len(ids) for tokenizer in self.tokenizers.values() for ids in tokenizer.plain_ids(captions))

    def cut_captions(self, captions: Sequence[str]) -> list[str]:
        """A warning for each text encoder that cannot take all of some caption."""
        return [
            f"{len(cut)} of {len(captions)} caption(s) are cut to the {tokenizer.limit} tokens that {encoder} takes, "
            f"such as '{cut[0][:_SHOWN_CHARACTERS]}...'."
            for encoder, tokenizer in self.tokenizers.items()
            if (cut := tokenizer.too_long(captions))
        ]

    def cache_inputs(
        self, encoder: str, datasets: Sequence[ImageDataset], prompts: Sequence[str]
    ) -> Iterator[CacheInput]:
        negative = self.family.config.sample.negative_prompt or ""
        sampled = [*prompts, negative] if prompts else []
        for text in dict.fromkeys(["", *sampled, *(text for dataset in datasets for text in dataset.captions())]):
            ids = self.tokenizers[encoder](text)
            yield CacheInput(str(ids.tolist()), f"'{text}'", {"ids": ids}.copy)
        if prompts and encoder in self._skipping():
            yield self._unskipped(encoder, negative)


def prefixed(name: str, batch: Batch) -> Batch:
    """A batch is flat, so the entries of one model go under `<name>/`."""
    return {f"{name}/{key}": value for key, value in batch.items()}


def unprefixed(name: str, batch: Batch) -> Batch:
    return {key.partition("/")[2]: value for key, value in batch.items() if key.startswith(f"{name}/")}
