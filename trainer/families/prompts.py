"""A caption's token ids for one text encoder, and the layer of CLIP that `pipeline.clip_skip` reads."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from trainer.data.loader import Batch
from trainer.errors import InputError
from trainer.models.lora_files import KOHYA_FILE
from trainer.models.weights import read_header

if TYPE_CHECKING:
    from trainer.families.latent_diffusion import LatentDiffusion

PADDING = -1
"""Stands for the pad token in ids that also serve as their own mask."""
UNPADDED = "unpadded"
"""An entry beside a text encoder's `ids` or `mask`. It is there only if no prompt has padding left to mask."""
_COUNTED_AT_ONCE = 2048
_DEFAULT_LAYERS = 12


class PromptTokenizer:
    """With several chunks, each is a prompt of its own, between the start and end tokens that CLIP expects."""

    def __init__(self, tokenizer: Any, length: int, chunks: int = 1) -> None:
        self.stock, self.length, self.chunks = tokenizer, length, chunks
        self.limit = chunks * (length - tokenizer.num_special_tokens_to_add())
        """The most tokens of a caption that are kept."""
        self.expand: Callable[[str], str] = str
        """Writes out the new tokens that have several vectors."""

    def __call__(self, caption: str) -> torch.Tensor:
        tokenizer = self.stock
        if self.chunks == 1:
            options = {"padding": "max_length", "truncation": True, "max_length": self.length}
            return torch.tensor(tokenizer(self.expand(caption), **options).input_ids)
        tokens, room, ids = self.plain_ids([caption])[0], self.limit // self.chunks, []
        for start in range(0, self.limit, room):
            chunk = [tokenizer.bos_token_id, *tokens[start : start + room], tokenizer.eos_token_id]
            ids += chunk + [tokenizer.pad_token_id] * (self.length - len(chunk))
        return torch.tensor(ids)

    def too_long(self, captions: Sequence[str]) -> list[str]:
        # A token is at least a byte, so most captions need no tokenizing.
        long = [caption for caption in captions if len(self.expand(caption).encode()) >= self.limit]
        groups = (long[start : start + _COUNTED_AT_ONCE] for start in range(0, len(long), _COUNTED_AT_ONCE))
        return [
            c for group in groups for c, ids in zip(group, self.plain_ids(group), strict=True) if len(ids) > self.limit
        ]

    def plain_ids(self, captions: Sequence[str]) -> list[list[int]]:
        return self.stock(list(map(self.expand, captions)), add_special_tokens=False, verbose=False).input_ids


class TemplateTokenizer(PromptTokenizer):
    """For a language model: the caption in a template, cut to `length`, then `suffix`, then `PADDING`."""

    def __init__(self, tokenizer: Any, template: Callable[[str], str], length: int, suffix: str = "") -> None:
        self._suffix: list[int] = tokenizer(suffix).input_ids if suffix else []
        super().__init__(tokenizer, length + len(self._suffix))
        self._template, self._room = template, length
        self.limit = length - len(tokenizer(template(""), verbose=False).input_ids)
        if self.limit < 1:
            raise InputError(
                f"pipeline.prompt_tokens leaves no room for a caption in the template. Add at least {1 - self.limit}."
            )

    def __call__(self, caption: str) -> torch.Tensor:
        ids = self.stock(self._template(caption), truncation=True, max_length=self._room).input_ids + self._suffix
        return torch.tensor(ids + [PADDING] * (self.length - len(ids)))


def trim_prompts(batch: Batch, encoder: str, multiple: int, read_multiple: int = 1, least: int = 1) -> Batch:
    """Cuts each prompt of `encoder` in `batch`, under any prefix, to the longest, rounded up to a `multiple`.

    The denoiser itself fills a prompt up to `read_multiple` tokens, which need no mask. This runs on the host,
    where lengths cost no wait.
    """
    trimmed = dict(batch)
    for key, value in batch.items():
        prefix, _, name = key.rpartition("/")
        if name not in ("ids", "mask") or prefix.rpartition("/")[2] != encoder:
            continue
        lengths = (value != PADDING if name == "ids" else value).sum(-1)
        width = min(_round_up(max(int(lengths.max()), least), multiple), value.shape[-1])
        axis = value.ndim - 1
        # Beside ids there may be an image. A cache's entries have a row for each token, apart from `pooled`.
        siblings = [each for each in batch if each.rpartition("/")[0] == prefix and each != f"{prefix}/pooled"]
        for each in [key] if name == "ids" else siblings:
            trimmed[each] = batch[each].narrow(axis, 0, width).clone()
        if _round_up(int(lengths.min()), read_multiple) >= width:
            trimmed[f"{prefix}/{UNPADDED}"] = torch.ones_like(lengths, dtype=torch.bool)
    return trimmed


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


# The stock pipelines skip no layer of a negative prompt. So in samples, `unskipped` marks the rows that skip none.


def check_clip_skip(family: "LatentDiffusion", skip: int) -> None:
    if "unskipped" not in inspect.signature(family.encode_text).parameters:
        raise InputError(
            f"pipeline.clip_skip does not apply to {type(family).__name__}, which has its own encode_text."
        )
    for name in family.clip_encoders:
        if skip > (layers := family.model_config(name).get("num_hidden_layers", _DEFAULT_LAYERS)):
            raise InputError(f"pipeline.clip_skip={skip} must be at most {layers}, the number of layers of {name}.")


def clip_skip_warnings(family: "LatentDiffusion") -> list[str]:
    """kohya's configs often say `clip_skip = 1` for SDXL, where its scripts ignore the setting."""
    skip, usual = family.config.pipeline.clip_skip, family.usual_clip_skip
    if not skip:
        return _lora_warnings(family) if family.clip_encoders and usual == 1 else []
    if skip >= usual:
        return []
    return [f"pipeline.clip_skip={skip} is not this family's usual layer, which is {usual}. Leave it unset for that."]


def _lora_warnings(family: "LatentDiffusion") -> list[str]:
    """Of the LoRAs to start from whose kohya metadata says that they were trained on an earlier layer."""
    paths = [Path(path).expanduser() for path in map(family.adapter_path, family.specs) if path]
    files = dict.fromkeys(path / KOHYA_FILE if path.is_dir() else path for path in paths)
    skips = {file: read_header(file)[1].get("ss_clip_skip", "") for file in files if file.is_file()}
    return [
        f"{file} was trained at clip skip {skip}, and this run skips no layer. To match, add pipeline.clip_skip={skip}"
        for file, skip in skips.items()
        if skip.isdecimal() and int(skip) > 1
    ]


def clip_skip_lines(family: "LatentDiffusion") -> list[str]:
    """The end of the Python that loads an export."""
    skip, usual = family.config.pipeline.clip_skip, family.usual_clip_skip
    if not skip or skip == usual:
        return []
    lines = [
        f"# Trained at clip skip {skip}, as kohya and the web UIs count. "
        f"In diffusers that is pipe(prompt, clip_skip={skip - usual})"
    ]
    if family.stock_class == "StableDiffusionPipeline":
        lines.append("vars(pipe.text_encoder)['text_model'] = pipe.text_encoder  # for clip_skip under transformers 5")
    return lines


def chosen_layer(
    hidden_states: Sequence[torch.Tensor], skip: int | None, unskipped: torch.Tensor | None
) -> torch.Tensor:
    """For SDXL and SD3, which read the last layer but one by default, without the final norm."""
    return _unless(unskipped, hidden_states[-(skip or 2)], hidden_states[-2])


@contextmanager
def normalising_layer(model: Any, skip: int | None, unskipped: torch.Tensor | None) -> Iterator[None]:
    """For SD 1 and 2. The final norm is handed the earlier layer inside the model's call, where it has its weights."""
    if not skip:
        yield
        return
    outputs: list[torch.Tensor] = []
    with (
        model.encoder.layers[-skip].register_forward_hook(lambda _, args, output: outputs.append(output)),
        model.final_layer_norm.register_forward_pre_hook(lambda _, args: _unless(unskipped, outputs.pop(), args[0])),
    ):
        yield


def _unless(unskipped: torch.Tensor | None, skipped: torch.Tensor, usual: torch.Tensor) -> torch.Tensor:
    return skipped if unskipped is None else torch.where(unskipped[:, None, None], usual, skipped)
