"""The rewards that judge a language model's completions."""

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any

import torch

from trainer.errors import InputError, suggest
from trainer.families.base import Pipeline
from trainer.families.language_model import Prompt, as_messages, open_tokenizer
from trainer.fields import find
from trainer.sharding.composite import Composite


class TextFunction:
    """Is given those of `completions`, `prompts` and the rows' other columns that it names."""

    def __init__(self, key: str, name: str) -> None:
        self._name, self._function = name, find(key, name)
        if not callable(self._function):
            raise InputError(f"{key}: {name} is not a function.")
        parameters = inspect.signature(self._function).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        self._takes_all = any(each.kind == each.VAR_KEYWORD for each in parameters)
        self._names = {each.name for each in named}
        self._needed = {each.name for each in named if each.default is each.empty} - {"completions", "prompts"}
        if not (self._takes_all or "completions" in self._names):
            raise InputError(f"{key}: {name} needs an argument called completions.")

    def check_columns(self, columns: Sequence[str]) -> None:
        for name in self._needed.difference(columns):
            raise InputError(f"The reward {self._name} takes '{name}', which is no column. {suggest(name, columns)}")

    def __call__(self, models: Composite, /, **samples: list[Any]) -> torch.Tensor:
        taken = {name: values for name, values in samples.items() if self._takes_all or name in self._names}
        result, rows = self._function(**taken), len(samples["completions"])
        with contextlib.suppress(TypeError, ValueError):
            return torch.tensor([float(value) for _, value in zip(range(rows), result, strict=True)])
        raise InputError(
            f"The reward {self._name} must give one number for each of {rows} completion(s): {result!r:.200}"
        )


class TextClassifier:
    """A frozen sequence classifier. The reward is its logit or, with two labels, the log-odds of the second."""

    def __init__(self, key: str, name: str, pipeline: Pipeline) -> None:
        spec = pipeline.transformers_spec(name)
        model: Any = spec.build_empty()
        if not type(model).__name__.endswith("ForSequenceClassification") or model.config.num_labels > 2:
            raise InputError(
                f"{key}: {name} is a {type(model).__name__}, not a sequence classifier of one or two labels."
            )
        self._name, self._tokenizer = name, open_tokenizer(spec)
        padding = model.config.get_text_config().pad_token_id
        if padding is None:
            raise InputError(f"{key}: {name} cannot read a padded batch. Set +models.{name}.args.pad_token_id.")
        self._tokenizer.pad_token_id = padding  # a decoder finds the last token of a row by it
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self._most_tokens = min(self._tokenizer.model_max_length, positions or 2**31)

    def __call__(self, models: Composite, /, completions: list[str], prompts: list[Prompt], **_: Any) -> torch.Tensor:
        tokenizer, conversations = self._tokenizer, list(map(as_messages, prompts))
        options = {"padding": True, "padding_side": "right", "truncation": True, "max_length": self._most_tokens}
        if tokenizer.chat_template:
            answers = [{"role": "assistant", "content": text} for text in completions]
            answered = [[*messages, answer] for messages, answer in zip(conversations, answers, strict=True)]
            texts = tokenizer.apply_chat_template(answered, tokenize=False)
            inputs = tokenizer(texts, add_special_tokens=False, return_tensors="pt", **options)
        else:
            questions = [messages[-1]["content"] for messages in conversations]
            inputs = tokenizer(questions, completions, return_tensors="pt", **options)
        on_device = {key: models.to_device(value) for key, value in inputs.items()}
        logits = models.to_host(models[self._name](**on_device).logits).float()
        return logits[:, 1] - logits[:, 0] if logits.shape[1] == 2 else logits[:, 0]
