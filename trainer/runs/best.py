"""The best validation so far, and when a run has waited long enough for a better one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from trainer.config.schema import ValidationConfig
from trainer.errors import InputError, suggest


@dataclass
class Best:
    step: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    """All of that validation."""
    misses: int = 0
    """Validations since then."""
    baseline: float | None = None
    """The watched value before the first step."""

    def update(self, options: ValidationConfig, step: int, metrics: Mapping[str, float]) -> None:
        """A tie keeps the earlier step, and a value that is not finite is never the best."""
        key, sign = options.key, -1 if options.maximises else 1
        value = watched_value(options, metrics)
        if math.isfinite(value) and (self.step is None or sign * value < sign * self.metrics[key]):
            self.step, self.misses = step, 0
            self.metrics = {name: each for name, each in metrics.items() if math.isfinite(each)}
        elif options.every and step % options.every == 0:  # the extra one at the end must not hasten a longer run
            self.misses += 1

    def is_worse_than_baseline(self, options: ValidationConfig) -> bool:
        if self.step is None or self.baseline is None:
            return False
        value = self.metrics[options.key]
        return value < self.baseline if options.maximises else value > self.baseline

    def is_out_of_patience(self, options: ValidationConfig) -> bool:
        return self.misses >= (options.patience or math.inf)


def watched_value(options: ValidationConfig, metrics: Mapping[str, float]) -> float:
    if options.key not in metrics:
        names = [key.removeprefix("validation")[1:] for key in metrics if key.startswith("validation")]
        name = options.metric or "loss"
        if name in metrics:
            raise InputError(f"validation.metric={name} is looked for as '{options.key}'. Add it under that name.")
        raise InputError(f"validation.metric={name} is not among the validation's metrics. {suggest(name, names)}")
    return metrics[options.key]
