"""A stock causal language model: its tokenizer, sampling that no layout changes, and the likelihood of a sample."""

import inspect
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import cross_entropy, pad

from trainer.data.loader import Batch
from trainer.errors import InputError
from trainer.families.base import Adapters, Pipeline
from trainer.models.pretrained import TransformersSpec, library_class, stock_loading_lines
from trainer.models.weights import read_json
from trainer.sharding.composite import Composite

MODEL = "language_model"
Prompt = str | list[dict[str, Any]]
"""Text, or the messages of a conversation."""


def open_tokenizer(spec: TransformersSpec) -> Any:
    try:
        tokenizer = library_class("transformers", "AutoTokenizer").from_pretrained(spec.folder, trust_remote_code=False)
    except Exception as error:  # each tokenizer raises what it likes
        reason = " ".join(str(error).split())[:400]
        raise InputError(f"Cannot load the tokenizer of {spec.origin}: {reason}") from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of a folder without the files
        raise InputError(f"{spec.origin} has no tokenizer files.")
    return tokenizer


def as_messages(prompt: Prompt) -> list[dict[str, Any]]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


class TokenSampler:
    """A logits processor that leaves one token a row, drawn with that row's own generator on the host.

    It draws by the Gumbel-max trick, which rounding changes only at a near tie. A search of the cumulative sum would
    be changed at the edge of every token. It draws a block of tokens, then one of those, to need few random numbers.
    """

    def __init__(self, seeds: Sequence[int], temperature: float) -> None:
        self._generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        self._temperature = temperature

    def __call__(self, ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        rows, tokens = logits.shape
        side = math.isqrt(tokens - 1) + 1
        blocks = pad(logits / self._temperature, (0, side * side - tokens), value=-math.inf).view(rows, side, side)
        uniform = torch.stack([torch.rand(2, side, generator=each, dtype=torch.float64) for each in self._generators])
        gumbel = uniform.log().neg().log().neg().float().to(logits.device)
        block = (blocks.logsumexp(2) + gumbel[:, 0]).argmax(1)
        within = (blocks[torch.arange(rows, device=logits.device), block] + gumbel[:, 1]).argmax(1)
        return torch.full_like(logits, -math.inf).scatter_(1, (block * side + within)[:, None], 0.0)


class LanguageModel(Pipeline):
    description = "a causal language model, such as pipeline=lm"

    def open(self) -> None:
        if MODEL not in self.config.models:
            raise InputError(f"This pipeline needs models.{MODEL}.")

    def finish_open(self) -> None:
        spec = self.transformers_spec(MODEL)
        model: Any = spec.build_empty()
        self._inputs = inspect.signature(model.forward).parameters.keys()
        if model.config.is_encoder_decoder or not model.can_generate():
            raise InputError(f"{spec.origin} is a {type(model).__name__}, not a causal language model.")
        self.tokenizer = open_tokenizer(spec)
        self.context_length: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        file = spec.folder / "generation_config.json"  # a model that is built from its config has not read it
        stated = read_json(file).get("eos_token_id") if file.is_file() else None
        stated = getattr(model.config.get_text_config(), "eos_token_id", None) if stated is None else stated
        ends = [self.tokenizer.eos_token_id, *(stated if isinstance(stated, list) else [stated])]
        self.end_ids: list[int] = [token for token in ends if token is not None]
        if not self.end_ids:
            raise InputError(f"{spec.origin} has no end token, in its tokenizer or in its generation_config.json.")

    def encode(self, prompt: Prompt) -> list[int]:
        """Messages go through the chat template, and end in the start of an answer."""
        if isinstance(prompt, str):
            return self.tokenizer(prompt, verbose=False).input_ids
        return self.tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=True)["input_ids"]

    def pad_prompts(self, prompts: Sequence[torch.Tensor]) -> Batch:
        """On the left, so that all completions start in one column."""
        length = max(map(len, prompts))
        ids = [pad(prompt, (length - len(prompt), 0), value=self.end_ids[0]) for prompt in prompts]
        mask = [pad(torch.ones_like(prompt), (length - len(prompt), 0)) for prompt in prompts]
        return {"prompt_ids": torch.stack(ids), "prompt_mask": torch.stack(mask)}

    def complete(self, models: Composite, batch: Batch, sampler: TokenSampler, most_tokens: int) -> Batch:
        """Adds to `pad_prompts`. The mask covers a completion's tokens, up to and with its end token."""

        def generate(model: Any) -> torch.Tensor:
            return model.generate(
                input_ids=batch["prompt_ids"],
                attention_mask=batch["prompt_mask"],
                logits_processor=[sampler],
                do_sample=False,
                use_cache=True,
                max_new_tokens=most_tokens,
                eos_token_id=self.end_ids,
                pad_token_id=self.end_ids[0],
                # A rank that has finished goes on calling the model, whose shards the others need.
                synced_gpus=torch.distributed.get_world_size() > 1,
            )

        ids = models.within(MODEL, generate)[:, batch["prompt_ids"].shape[1] :]
        is_end = torch.isin(ids, ids.new_tensor(self.end_ids)).long()
        return {"completion_ids": ids, "completion_mask": (is_end.cumsum(1) - is_end == 0).long()}

    def longest_completion(self, models: Composite, batch: Batch, tokens: int) -> Batch:
        """For `plan`, in place of `complete`: one pass that fills the cache as far as the last token would."""
        ids = pad(batch["prompt_ids"], (0, tokens))
        models[MODEL](**self._accepted(input_ids=ids, use_cache=True, logits_to_keep=1))
        return dict.fromkeys(["completion_ids", "completion_mask"], torch.ones_like(ids[:, -tokens:]))

    def log_probabilities(self, model: Any, batch: Batch, temperature: float) -> torch.Tensor:
        """Of each token of the completions."""
        targets = batch["completion_ids"]
        ids = torch.cat([batch["prompt_ids"], targets], dim=1)[:, :-1]
        mask = torch.cat([batch["prompt_mask"], batch["completion_mask"]], dim=1)[:, :-1]
        positions, kept = (mask.cumsum(1) - 1).clamp(min=0), targets.shape[1]
        options = self._accepted(position_ids=positions, use_cache=False, logits_to_keep=kept)
        logits = model(input_ids=ids, attention_mask=mask, **options).logits[:, -kept:].float() / temperature
        return -cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none").view_as(targets)

    def _accepted(self, **options: Any) -> dict[str, Any]:
        return {name: value for name, value in options.items() if name in self._inputs}

    def export_adapters(self, folder: Path, adapters: Adapters) -> None:
        super().export_adapters(folder, adapters)
        if MODEL in adapters:
            self.tokenizer.save_pretrained(folder / f"{MODEL}_lora")

    def how_to_load(self, folder: Path, shown_as: str | None = None) -> str:
        lines = [super().how_to_load(folder, shown_as)]
        for name in [name for name in (MODEL, f"{MODEL}_lora") if (folder / name).is_dir()][:1]:
            path = str(Path(shown_as or folder, name))
            lines += stock_loading_lines("transformers", "AutoTokenizer", "tokenizer", path)
        return "\n".join(lines)


class TinyLanguageModel(LanguageModel):
    """The bundled one, with random weights."""

    bundled_models = (MODEL,)
    real_command = "+experiment=grpo pipeline=lm data.path=<file of prompts> task.rewards=[<module.function>]"
