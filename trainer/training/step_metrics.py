"""Names what the phases of a step have measured."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from trainer.tasks.base import Phase

Metrics = dict[str, float]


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
