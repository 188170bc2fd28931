"""The least memory that a layout can need, judged from the layouts traced so far. It spares tracing most of them."""

import math

from trainer.config.schema import Config
from trainer.planning.trace import Estimate
from trainer.sharding.plan import shard_count


class LowerBound:
    def __init__(self, devices: int, group_size: int) -> None:
        self._devices, self._group_size = devices, group_size
        self._traced: list[tuple[Config, Estimate]] = []

    def learn(self, config: Config, estimate: Estimate) -> None:
        self._traced.append((config, estimate))

    def __call__(self, config: Config) -> float:
        return max((self._from(traced, estimate, config) for traced, estimate in self._traced), default=0.0)

    def _on_device(self, whole: dict[str, int], config: Config) -> float:
        return sum(
            nbytes / shard_count(config.models[name].strategy, self._devices, self._group_size)
            for name, nbytes in whole.items()
            if not config.models[name].offload
        )

    def _from(self, traced: Config, estimate: Estimate, config: Config) -> float:
        share = math.ceil(config.train.batch_size / self._devices)
        chosen = config.train.micro_batch_size
        rows = min(chosen, share) if isinstance(chosen, int) else share
        in_pass = 0.0
        if _recomputed(traced) == _recomputed(config):
            in_pass += estimate.device["activations"] * min(1.0, rows / estimate.micro_batch_size)
        if traced.models == config.models:
            in_pass += estimate.device["gathered"]
        gradients = self._on_device(estimate.whole_gradients, config)
        # Only under accumulation are the gradients there beside the activations.
        passing = in_pass + gradients if rows < share else max(in_pass, gradients)
        return self._on_device(estimate.whole_state, config) + passing


def _recomputed(config: Config) -> list[str]:
    return [name for name, model in config.models.items() if model.activation_checkpointing]
