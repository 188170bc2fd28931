"""Learning-rate schedules: pure functions of the number of updates, so there is no state to save or shard."""

import math

from trainer.optim.settings import ScheduleConfig


def is_constant(schedule: ScheduleConfig) -> bool:
    return schedule.name == "constant" and not schedule.warmup_steps


def lr_factor(schedule: ScheduleConfig, updates_done: int, total_steps: int) -> float:
    warmup = schedule.warmup_steps or 0
    if updates_done < warmup:
        return (updates_done + 1) / warmup
    if schedule.name == "constant":
        return 1.0
    progress = min(1.0, (updates_done - warmup) / max(1, total_steps - warmup))
    remaining = 1 - progress if schedule.name == "linear" else (1 + math.cos(math.pi * progress)) / 2
    final = schedule.final_ratio or 0.0
    return final + (1 - final) * remaining
