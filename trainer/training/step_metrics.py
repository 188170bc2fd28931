"""Names what a step has measured, and stops a run whose steps are too often not finite."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from trainer.errors import RunError
from trainer.runs.state import Progress
from trainer.tasks.base import Phase

Metrics = dict[str, float]
_MOST_IN_A_ROW = 5
_MOST_RECENT, _RECENT_STEPS = 10, 100


def step_metrics(phases: Sequence[Phase], measured: Sequence[Mapping[str, float]], *, by_phase: bool) -> Metrics:
    """`measured` has each phase's `loss/<term>`, `metric/<name>` and `grad_norm/<model>`.

    A name that several phases share, or with `by_phase` any name, is also logged as `<kind>/<phase>/<name>`.
    """
    values: dict[str, list[float]] = {}
    for own in measured:
        for key, value in own.items():
            values.setdefault(key, []).append(value)
    terms = {key: sum(each) for key, each in values.items() if key.startswith("loss/")}
    norms = {key: math.hypot(*each) for key, each in values.items() if key.startswith("grad_norm/")}
    metrics = {"loss": sum(terms.values()), "grad_norm": math.hypot(*norms.values()), **norms}
    metrics |= terms if len(terms) > 1 or by_phase else {}
    metrics |= {key: sum(each) / len(each) for key, each in values.items() if key.startswith("metric/")}
    for label, own in zip(_labels(phases), measured, strict=True):
        for key, value in own.items():
            kind, _, name = key.partition("/")
            if len(values[key]) > 1 or (by_phase and name != label):
                metrics[f"{kind}/{label}/{name}"] = value
    return metrics


def _labels(phases: Sequence[Phase]) -> list[str]:
    """A phase that is repeated within a step is numbered."""
    counts, seen, labels = Counter(phase.name for phase in phases), Counter[str](), []
    for phase in phases:
        seen[phase.name] += 1
        labels.append(f"{phase.name}.{seen[phase.name]}" if counts[phase.name] > 1 else phase.name)
    return labels


class NotFinite(RunError):
    """All ranks raise it at the same step."""


def count_skips(
    progress: Progress, step: int, skipped: Mapping[str, bool], metrics: Mapping[str, float], *, is_final: bool
) -> None:
    """`skipped` is by phase, since one that runs rarely may fail every time."""
    for phase, is_skipped in skipped.items():
        in_a_row = progress.skips_in_a_row.pop(phase, 0)
        if is_skipped:
            progress.skips_in_a_row[phase] = in_a_row + 1
    if not any(skipped.values()):
        return
    progress.recent_skips = [*(other for other in progress.recent_skips if other > step - _RECENT_STEPS), step]
    recent = progress.recent_skips
    in_a_row = max(progress.skips_in_a_row.get(phase, 0) for phase in skipped)
    never_worked = in_a_row == step and (step > 1 or is_final)
    never_recovered = in_a_row > 1 and is_final
    if never_worked or never_recovered or in_a_row >= _MOST_IN_A_ROW or len(recent) >= _MOST_RECENT:
        bad = [key for key, value in metrics.items() if not (math.isfinite(value) or key.startswith("metric/"))]
        before = f" So it was at {len(recent) - 1} earlier step(s), from step {recent[0]} on." * (len(recent) > 1)
        raise NotFinite(
            f"At step {step}, {', '.join(bad) or 'grad_norm'} is not finite.{before} Nothing from this step on was "
            "saved. Try lower learning rates or precision=fp32."
        )
