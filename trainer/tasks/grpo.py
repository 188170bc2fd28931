"""Group relative policy optimisation (Shao et al. 2024, "DeepSeekMath").

A language model writes several completions of a prompt, and learns to make those likelier that beat their group.
"""

import logging
from dataclasses import dataclass
from typing import Any

import torch

from trainer.data.loader import COUNT, Batch
from trainer.data.prompt_rows import PromptRows, Row
from trainer.data.records import BadRow
from trainer.data.settings import Source
from trainer.errors import InputError
from trainer.families.language_model import MODEL, LanguageModel, TokenSampler, as_messages
from trainer.fields import bounded
from trainer.seeding import Draws
from trainer.sharding.composite import Composite
from trainer.tasks.base import Metric, Phase, Task
from trainer.tasks.rollouts import Reward, RewardTuning
from trainer.tasks.text_rewards import TextClassifier, TextFunction

log = logging.getLogger(__name__)


@dataclass
class Grpo(RewardTuning, Task[LanguageModel]):
    branches_on_batch = True  # models look at their masks

    max_new_tokens: int = bounded(256, least=1)
    temperature: float = bounded(1.0, above=0)
    kl_weight: float = bounded(0.04, least=0)
    chat: bool = True
    """A prompt that is text becomes the user's message, if the model has a chat template."""

    def models(self) -> list[str]:
        return [name for name in self.config.models if name != "reference" or self.kl_weight]

    def phases(self) -> list[Phase]:
        return [Phase("policy", (MODEL,))]

    def why_unused(self, key: str) -> str | None:
        return None if key.removeprefix("data.") in PromptRows.options else super().why_unused(key)

    def open_reward(self, name: str) -> Reward:
        if name in self.config.models:
            return TextClassifier("task.rewards", name, self.pipeline)
        return TextFunction("task.rewards", name)

    def dataset(self) -> PromptRows:
        return self._read("data.path", self.config.data.path)

    def validation_dataset(self, path: str) -> PromptRows:
        return self._read("validation.path", path)

    def example_to_plan(self) -> Row:
        return self.dataset().longest() if self.config.data.path else {"prompt": "word " * 256}

    def _read(self, key: str, path: str | None) -> PromptRows:
        if not path:
            raise InputError(f"Set {key} to a file of prompts.")
        return PromptRows(Source(key, path), self.config.data, self._measure, self.progress_bar)

    def check_rewards(self, dataset: PromptRows) -> None:
        for name in {"prompts", "completions"}.intersection(dataset.columns):
            raise InputError(f"The data has a column '{name}', which is the name of a reward's argument. Rename it.")
        for reward in self._rewards.values():
            if isinstance(reward, TextFunction):
                reward.check_columns(dataset.columns)

    def _measure(self, row: Row) -> int:
        try:
            tokens = len(self._ids(row))
        except Exception as error:  # a chat template raises what it likes
            raise BadRow(f"the tokenizer cannot encode the prompt: {error}") from None
        context = self.pipeline.context_length
        if context and tokens + self.max_new_tokens > context:
            raise BadRow(
                f"its {tokens} tokens and task.max_new_tokens={self.max_new_tokens} are more than the model's "
                f"context of {context}"
            )
        return tokens

    def _ids(self, row: Row) -> list[int]:
        is_chat = self.chat and self.pipeline.tokenizer.chat_template
        return self.pipeline.encode(as_messages(row["prompt"]) if is_chat else row["prompt"])

    def prepare(self, example: Row, draws: Draws) -> dict[str, Any]:
        return {"ids": torch.tensor(self._ids(example)), "row": example, "seed": draws.below("rollout", 2**53)}

    def collate(self, samples: list[Batch]) -> dict[str, Any]:
        ids, rows, seeds = ([sample[key] for sample in samples] for key in ("ids", "row", "seed"))
        return {**self.pipeline.pad_prompts(ids), "row": rows, "seed": torch.tensor(seeds)}

    def rollout(self, models: Composite, batch: dict[str, Any]) -> dict[str, torch.Tensor | Metric]:
        pipeline, rows = self.pipeline, batch["row"]
        if self.is_planned:
            made = pipeline.longest_completion(models, batch, self.max_new_tokens)
        else:
            sampler = TokenSampler(batch["seed"].tolist(), self.temperature)
            made = pipeline.complete(models, batch, sampler, self.max_new_tokens)
        lengths = made["completion_mask"].sum(1)
        written = [ids[:length] for ids, length in zip(made["completion_ids"].tolist(), lengths.tolist(), strict=True)]
        completions = pipeline.tokenizer.batch_decode(written, skip_special_tokens=True)
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        rewards = self.score(models, batch, **columns | {"prompts": columns["prompt"], "completions": completions})
        log.info(
            "step %d: %.200r > %.1000r, reward %g", self.step, rows[0]["prompt"], completions[0], rewards["reward"][0]
        )
        is_cut = torch.tensor([ids[-1] not in pipeline.end_ids for ids in written])
        return {**made, **rewards, COUNT: lengths, "tokens": Metric(lengths), "cut_off": Metric(is_cut)}

    def loss(self, models: Composite, batch: Batch, phase: str) -> dict[str, torch.Tensor]:
        """Sums over tokens. Each rollout is trained on once, so the paper's ratio is 1, and is never clipped."""
        is_written = batch["completion_mask"]
        policy = self.pipeline.log_probabilities(models[MODEL], batch, self.temperature)
        ratio = (policy - policy.detach()).exp()
        terms = {"policy": -batch["advantage"] * (ratio * is_written).sum(1)}
        if self.kl_weight:
            with torch.no_grad():
                reference = self.pipeline.log_probabilities(models["reference"], batch, self.temperature)
            gap = (reference - policy) * is_written
            terms["kl"] = self.kl_weight * (gap.exp() - gap - 1).sum(1)
        return terms
