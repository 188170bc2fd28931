"""Notices when a run mostly waits for its data."""

from collections.abc import Mapping

from trainer.data.settings import DataConfig

_LEAST_STEPS, _LEAST_SECONDS = 5, 1.0


class DataWait:
    def __init__(self, config: DataConfig) -> None:
        self._config = config
        self._steps, self._waited, self._elapsed, self._has_warned = 0, 0.0, 0.0, False

    def warning(self, metrics: Mapping[str, float]) -> str | None:
        """Takes each step's metrics, and returns a warning at most once."""
        self._steps += 1
        if self._steps == 1 or self._has_warned:  # the first step also starts the workers
            return None
        self._waited += metrics["data_seconds"]
        self._elapsed += metrics["step_seconds"]
        if self._steps <= _LEAST_STEPS or self._waited < max(_LEAST_SECONDS, self._elapsed / 2):
            return None
        self._has_warned, config = True, self._config
        advice = [
            "Move the data to a local disk",
            f"raise data.workers (now {config.workers}) as far as there are cores",
        ]
        advice += [] if config.cache else ["set data.cache=true if an encoder is frozen"]
        advice += [] if config.reduced_decoding else ["set data.reduced_decoding=true for large JPEGs"]
        share = min(1.0, self._waited / self._elapsed)
        return f"This run waits for data {share:.0%} of the time. {', or '.join(advice)}."
