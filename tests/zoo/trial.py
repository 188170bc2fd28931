"""Draws specimens and trains them on two ranks."""

import re

from tests.support.together import train_together
from tests.zoo.registry import shuffled
from tests.zoo.specimens import PassedOver, specimen


def draw(kind, seed, count, folder, taken=()):
    """The first `count` that train in plain PyTorch, by name, and why each one between them was passed over."""
    entrants, passed_over = {}, {}
    for name in shuffled(kind, seed):
        if len(entrants) < count and name not in taken:
            try:
                entrants[name] = specimen(kind, name, folder)
            except PassedOver as reason:
                passed_over[name] = str(reason)
    return entrants, passed_over


def judge(entrants, folder):
    """By name, the gaps to plain PyTorch, or what went wrong. They share a run, and run alone only if that fails."""
    try:
        run = train_together(entrants.values(), folder / "-".join([next(iter(entrants)), str(len(entrants))]))
    except AssertionError as error:
        if len(entrants) > 1:
            return {name: judge({name: entrant}, folder)[name] for name, entrant in entrants.items()}
        (folder / f"{next(iter(entrants))}.log").write_text(str(error))
        reasons = re.findall(r"^\s*(\w*(?:[eE]rror|Exception): .*)", str(error), re.MULTILINE)
        return {name: {"fault": (reasons or ["the run failed"])[-1][:200]} for name in entrants}
    return {name: _verdict(entrant, run) for name, entrant in entrants.items()}


def _verdict(entrant, run):
    try:
        loss_gap, weight_gap = entrant.assert_matched(run)
    except (AssertionError, RuntimeError, OSError, ValueError) as error:  # the stock loader's too
        return {"fault": str(error).strip().partition("\n")[0][:200]}
    return {"loss_gap": loss_gap, "weight_gap": weight_gap, "tolerances": entrant.tolerances}
