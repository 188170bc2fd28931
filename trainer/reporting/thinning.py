"""Thins what TensorBoard gets of a long run, so that each tenfold of steps adds the same number of events."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

_UNTHINNED_STEPS = 10_000
_IMAGE_SPACING = 1.02
_RATES = ("samples_per_second", "flops_per_second", "utilisation")
_LARGEST = ("peak_memory_bytes", "compilations")


def is_image_due(step: int, last_written: int) -> bool:
    return step <= _UNTHINNED_STEPS or step >= last_written * _IMAGE_SPACING


@dataclass
class _Total:
    last_step: int = 0
    weighted: float = 0.0
    weight: float = 0.0
    largest: float = 0.0


class Stretch:
    """The steps since the last event: one up to step 10,000, then 10 up to step 100,000, and so on."""

    def __init__(self) -> None:
        self._totals: dict[str, _Total] = defaultdict(_Total)

    @staticmethod
    def ends_at(step: int) -> bool:
        length = 1
        while step > _UNTHINNED_STEPS * length:
            length *= 10
        return step % length == 0

    def add(self, step: int, values: Mapping[str, float]) -> None:
        for key, value in values.items():
            total, weight = self._totals[key], (values.get("step_seconds") or 1) if key in _RATES else 1
            total.last_step, total.largest = step, max(total.largest, value)
            total.weighted += weight * value
            total.weight += weight

    def take(self) -> list[tuple[int, dict[str, float]]]:
        """Each key's mean, at the last step that had the key, so that a validation loss stays at its own step."""
        by_step: dict[int, dict[str, float]] = defaultdict(dict)
        for key, total in self._totals.items():
            by_step[total.last_step][key] = total.largest if key in _LARGEST else total.weighted / total.weight
        self._totals.clear()
        return sorted(by_step.items())
