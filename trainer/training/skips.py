"""When steps that are not finite stop a run. A rare one is a bad batch or a kernel's fault, and is only skipped."""

import math
from collections.abc import Mapping

from trainer.errors import RunError
from trainer.runs.state import Progress

_MOST_IN_A_ROW = 5
_MOST_RECENT, _RECENT_STEPS = 10, 100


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
