"""Textual inversion (Gal et al. 2022): new tokens, whose vectors are a model of their own.

The text encoders keep their embedding tables. Where a prompt has a new token, its vector replaces the table's output.
"""

import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import load_file
from torch import nn

from trainer.errors import InputError, some_of
from trainer.families.prompts import PromptTokenizer
from trainer.families.settings import PipelineConfig
from trainer.models import internals
from trainer.models.pretrained import LoadableSpec
from trainer.models.settings import NEW_TOKENS, ModelConfig
from trainer.models.spec import WeightReader
from trainer.models.weights import MadeWeights, Weights, read_header
from trainer.sharding.composite import Composite
from trainer.sharding.modules import Traits

if TYPE_CHECKING:
    from trainer.families.latent_diffusion import LatentDiffusion

OPTIONS = ("new_tokens", "token_init", "token_vectors")
_LEGACY_EOS = 2
_KEY = f"models.{NEW_TOKENS}.path"


class TokenVectors(nn.Module):
    """For each text encoder, a table of the new rows."""

    def __init__(self, rows: int, widths: Mapping[str, int]) -> None:
        super().__init__()
        for encoder, width in widths.items():
            self.add_module(encoder, nn.Embedding(rows, width))

    def forward(self, encoder: str, rows: torch.Tensor) -> torch.Tensor:
        return self.get_submodule(encoder)(rows)


class NewTokens:
    """Adds the tokens to the family's tokenizers, exactly as the stock `load_textual_inversion` will."""

    def __init__(self, family: "LatentDiffusion", tokenizers: Mapping[str, PromptTokenizer]) -> None:
        options, self._family = family.config.pipeline, family
        _check_settings(options, family.config.models, family.text_encoders)
        self.names: list[str] = options.new_tokens or []
        self.path = family.config.models[NEW_TOKENS].path
        words = [] if self.path else options.token_init or []
        self._start_ids = {encoder: own.plain_ids(words) if words else [] for encoder, own in tokenizers.items()}
        if not all(ids for by_word in self._start_ids.values() for ids in by_word):
            raise InputError(f"pipeline.token_init={words} has an empty entry.")
        files = [_find_file(Path(self.path).expanduser(), name, len(self.names)) for name in self.names if self.path]
        self._stored = [_read_file(file, self.widths, family.token_file_keys) for file in files]
        first = family.text_encoders[0]
        of_words = [options.token_vectors or len(ids) for ids in self._start_ids[first]]
        self.counts = [len(token[first]) for token in self._stored] or of_words
        self._first_id = {encoder: len(tokenizer.stock) for encoder, tokenizer in tokenizers.items()}
        for encoder, tokenizer in tokenizers.items():
            self._add_to(encoder, tokenizer)

    def _add_to(self, encoder: str, tokenizer: PromptTokenizer) -> None:
        stock = tokenizer.stock
        tokenizer.expand = functools.partial(_expand, self.names, stock)
        for name, count in zip(self.names, self.counts, strict=True):
            if count > tokenizer.limit:
                raise InputError(
                    f"'{name}' would have {count} vectors, and {encoder} takes {tokenizer.limit} tokens. "
                    "Set fewer in pipeline.token_vectors."
                )
            parts, first = [name, *(f"{name}_{index}" for index in range(1, count))], len(stock)
            # A known word is in the vocabulary under a mark, as `dog</w>`. A new `dog` would also split `hotdog`.
            known = [*parts, f"{name}_{count}", f"{name}</w>", f"\N{LOWER ONE EIGHTH BLOCK}{name}"]
            if not stock.get_vocab().keys().isdisjoint(known):
                raise InputError(f"pipeline.new_tokens: {encoder} already has a token '{name}'. Try '<{name}>'.")
            stock.add_tokens(parts)
            if [at for at in tokenizer.plain_ids([name])[0] if at >= first] != list(range(first, first + count)):
                raise InputError(f"pipeline.new_tokens: the tokenizer of {encoder} rewrites '{name}'. Use lower case.")

    @contextmanager
    def embedded(self, models: Composite, encoder: str, ids: torch.Tensor) -> Iterator[torch.Tensor]:
        """Around a call of the text encoder. Yields the ids to give it, which are all in its own table."""
        first = self._first_id[encoder]
        is_new = ids >= first
        vectors = models[NEW_TOKENS](encoder, (ids - first).clamp(min=0))

        def replace(table: nn.Module, args: Any, output: torch.Tensor) -> torch.Tensor:
            return torch.where(is_new[..., None], vectors.to(output.dtype), output)

        with _table_of(models[encoder]).register_forward_hook(replace):
            yield ids.masked_fill(is_new, 0)

    def unused(self, captions: Sequence[str]) -> list[str]:
        """A warning for each token that would learn nothing."""
        return [
            f"The new token '{name}' is in no caption, so it learns nothing. Write it into the captions."
            for name in self.names
            if not any(name in caption for caption in captions)
        ]

    def left_behind(self) -> list[str]:
        """A warning if a LoRA starts from an export, and the tokens that were trained with it start anew."""
        files = [Path(path).expanduser() for path in map(self._family.adapter_path, self._family.specs) if path]
        return [
            f"{folder} also holds trained tokens, and this run starts them anew. To train them on, add "
            f"models.{NEW_TOKENS}.path={folder}"
            for folder in dict.fromkeys(file.parent if file.is_file() else file for file in files)
            if not self.path and any((folder / file_of(name)).is_file() for name in self.names)
        ]

    @functools.cached_property
    def widths(self) -> dict[str, int]:
        bases = self._family.bases
        return {encoder: _table_of(bases[encoder].build_empty()).embedding_dim for encoder in self._start_ids}

    def start_vectors(self) -> dict[str, torch.Tensor]:
        """Those of each token's file, or else of its word, repeated or cut to its number of vectors."""
        if self._stored:
            return {f"{name}.weight": torch.cat([token[name] for token in self._stored]) for name in self.widths}
        tensors = {}
        for encoder, by_word in self._start_ids.items():
            spec = self._family.bases[encoder]
            model: Any = spec.build_empty()
            reader, table = WeightReader(spec, model), model.get_input_embeddings().weight
            name = next(name for name, parameter in model.named_parameters() if parameter is table)
            ids = [own[at % len(own)] for own, count in zip(by_word, self.counts, strict=True) for at in range(count)]
            tensors[f"{encoder}.weight"] = torch.cat([reader.read(name, slice(at, at + 1)) for at in ids]).float()
        return tensors

    def files(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, dict[str, torch.Tensor]]:
        """From the model's tensors, a file for each token in the form that ComfyUI and the web UIs read."""
        rows = {encoder: tensors[f"{encoder}.weight"].split(self.counts) for encoder in self._start_ids}
        keys = self._family.token_file_keys
        return {
            file_of(name): {keys.get(encoder, name): own[at].clone() for encoder, own in rows.items()}
            for at, name in enumerate(self.names)
        }

    def loading_lines(self, export: str) -> list[str]:
        """Python that adds the tokens to the stock pipeline `pipe`."""
        family, files = self._family, {name: f"{export}/{file_of(name)}" for name in self.names}
        if not family.token_file_keys:
            return [f"pipe.load_textual_inversion({file!r})" for file in files.values()]
        lines = ["from safetensors.torch import load_file"]
        for encoder, key in family.token_file_keys.items():
            tokenizer = encoder.replace("text_encoder", "tokenizer")
            lines += [
                f"pipe.load_textual_inversion(load_file({file!r})[{key!r}], {name!r}, pipe.{tokenizer}, pipe.{encoder})"
                for name, file in files.items()
            ]
            if key.startswith("clip") and family.model_config(encoder).get("eos_token_id") == _LEGACY_EOS:
                inner = ".text_model" if family.class_name(encoder).endswith("WithProjection") else ""
                lines.append(
                    f"pipe.{encoder}{inner}.eos_token_id = pipe.{tokenizer}.eos_token_id"
                    "  # or CLIP takes a new token for the end of the prompt"
                )
        return lines


class NewTokensSpec(LoadableSpec):
    """It is made before the family's tokenizers are, and so looks the tokens up when it needs them."""

    is_new = True

    def __init__(self, family: "LatentDiffusion") -> None:
        self._family, self.traits = family, Traits()
        self.origin = family.config.models[NEW_TOKENS].path or "the words of pipeline.token_init"

    @property
    def _tokens(self) -> NewTokens:
        assert self._family.prompt_encoder.new_tokens
        return self._family.prompt_encoder.new_tokens

    def find_weights(self) -> Weights:
        return MadeWeights(self._tokens.start_vectors, "model", None if self._tokens.path else "new tokens from words")

    def construct(self) -> nn.Module:
        return TokenVectors(sum(self._tokens.counts), self._tokens.widths)

    def export_config(self, folder: Path, dtype: torch.dtype) -> None:
        """A token's file needs none."""

    def loading_lines(self, variable: str, path: str) -> list[str]:
        return self._tokens.loading_lines(str(Path(path).parent))


def _check_settings(options: PipelineConfig, models: Mapping[str, ModelConfig], encoders: Sequence[str]) -> None:
    names, words, model = options.new_tokens, options.token_init, models.get(NEW_TOKENS)
    if not names:
        raise InputError(
            "pipeline.new_tokens is not set. Name the tokens to train, as in 'pipeline.new_tokens=[<toy>]'."
        )
    if not model:
        raise InputError("The new tokens are a model of their own. Add '+models.new_tokens={mode: train, lr: 5e-4}'.")
    if model._target_ or model.args:
        raise InputError(f"models.{NEW_TOKENS} is made from pipeline.new_tokens, and takes no _target_ or args.")
    if not model.path and len(words or ()) != len(names):
        raise InputError(
            f"pipeline.token_init needs a word to start from for each of the {len(names)} new token(s), as in "
            "'pipeline.token_init=[dog]'."
        )
    for name in names:
        if not re.fullmatch(r"\S*\w\S*", name):
            raise InputError(f"pipeline.new_tokens: '{name}' must be one word, with a letter or a digit.")
    for first, second in itertools.permutations(names, 2):
        if first in second or file_of(first) == file_of(second):
            raise InputError(f"pipeline.new_tokens: '{first}' and '{second}' are too alike to be told apart.")
    for encoder in encoders:
        own = models[encoder]
        if model.trained and own.trained and own.stop_at and not (model.stop_at and model.stop_at <= own.stop_at):
            raise InputError(
                f"No gradient passes through {encoder} after its stop_at. "
                f"Set models.{NEW_TOKENS}.stop_at={own.stop_at}."
            )


def _table_of(encoder: Any) -> nn.Embedding:
    """The one that is called: T5's `get_input_embeddings` is another module with the same weight."""
    return encoder.encoder.embed_tokens if hasattr(encoder, "shared") else encoder.get_input_embeddings()


def _expand(names: Sequence[str], tokenizer: Any, caption: str) -> str:
    """`<toy>` becomes `<toy> <toy>_1` if it has two vectors."""
    has_token = any(name in caption for name in names)
    return internals.expand_new_tokens(caption, tokenizer) if has_token else caption


def file_of(name: str) -> str:
    """Within an export. The UIs call a token by the name of its file."""
    plain = re.sub(r"[^\w-]+", "_", name).strip("_") or "token"
    return f"embeddings/{plain}.safetensors"


def _find_file(path: Path, name: str, count: int) -> Path:
    if path.is_file():
        if count > 1:
            raise InputError(f"{_KEY}: {path} is the file of one token. For {count} tokens, give their folder.")
        return path
    if not path.is_dir():
        raise InputError(f"{_KEY}: {path} does not exist.")
    own = Path(file_of(name))
    for file in (path / own, path / own.name):
        if file.is_file():
            return file
    raise InputError(f"{_KEY}: {path} has no {own.name} for the token '{name}'.")


def _read_file(file: Path, widths: Mapping[str, int], keys: Mapping[str, str]) -> dict[str, torch.Tensor]:
    """A token's vectors by text encoder. `keys` name the encoders in the file, if there are several."""
    shapes = read_header(file)[0]
    # With one encoder, programs differ in what they call the file's only tensor.
    stored = keys or dict.fromkeys(widths, next(iter(shapes), ""))
    if shapes.keys() != set(stored.values()):
        wanted = " and ".join(keys.values()) or "one tensor"
        raise InputError(f"{_KEY}: a token of this family is {wanted}, and {file} holds {some_of(sorted(shapes), 3)}.")
    tensors = load_file(file)
    for key, tensor in tensors.items():
        if not (tensor.is_floating_point() and tensor.float().isfinite().all()):
            raise InputError(f"{_KEY}: the {key} of {file} is quantised or not finite.")
    vectors = {encoder: torch.atleast_2d(tensors[key]).float() for encoder, key in stored.items()}
    count = max(1, *map(len, vectors.values()))
    for encoder, own in vectors.items():
        if own.shape != (count, widths[encoder]):
            raise InputError(
                f"{_KEY}: {file} is for another model. Its {stored[encoder]} has shape {list(own.shape)}, "
                f"and {encoder} needs {[count, widths[encoder]]}."
            )
    return vectors
