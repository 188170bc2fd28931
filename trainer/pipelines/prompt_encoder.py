"""Captions to the keyword arguments of the denoiser, through a family's tokenizers and text encoders."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from trainer.data.cache import CacheInput
from trainer.data.example import Example
from trainer.data.image_dataset import ImageDataset
from trainer.data.loader import Batch
from trainer.models.composite import Composite

if TYPE_CHECKING:
    from trainer.pipelines.latent_diffusion import LatentDiffusion

Edit = tuple[str, Example]
"""A caption, and the example whose conditioning image it changes."""
_SHOWN_CHARACTERS = 60


class PromptEncoder:
    """The family says what to read of each text encoder (`encode_text`) and how to combine it (`join_prompts`)."""

    def __init__(self, family: "LatentDiffusion") -> None:
        self.family = family
        self.tokenizers = {name: family.prompt_tokenizer(name) for name in family.text_encoders}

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

    def encode(self, models: Composite, batch: Batch) -> dict[str, Any]:
        """The `prompts` that `denoise` takes, from a batch of `inputs`."""
        encoded = {}
        for encoder in self.tokenizers:
            own = unprefixed(encoder, batch)
            encoded[encoder] = self.run_encoder(encoder, models, own) if "ids" in own else own
        return self.family.join_prompts(encoded, batch)

    def run_encoder(self, encoder: str, models: Composite, batch: Batch) -> Batch:
        """Each chunk of a long caption is encoded as a prompt of its own."""
        ids, chunks = batch["ids"], self.tokenizers[encoder].chunks
        outputs = self.family.encode_text(models[encoder], encoder, ids.reshape(len(ids) * chunks, -1))
        by_chunk = {key: value.unflatten(0, (len(ids), chunks)) for key, value in outputs.items()}
        return {key: value[:, 0] if key == "pooled" else value.flatten(1, 2) for key, value in by_chunk.items()}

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
        for text in dict.fromkeys(["", *prompts, *(text for dataset in datasets for text in dataset.captions())]):
            ids = self.tokenizers[encoder](text)
            yield CacheInput(str(ids.tolist()), f"'{text}'", {"ids": ids}.copy)


def prefixed(name: str, batch: Batch) -> Batch:
    """A batch is flat, so the entries of one model go under `<name>/`."""
    return {f"{name}/{key}": value for key, value in batch.items()}


def unprefixed(name: str, batch: Batch) -> Batch:
    return {key.partition("/")[2]: value for key, value in batch.items() if key.startswith(f"{name}/")}
