"""What a run says about state."""

from collections.abc import Mapping, Sequence

from trainer.errors import RunError, some_of
from trainer.sharding.state_rules import GATHER, SAME, TASK


def shown(names: Sequence[str]) -> str:
    return some_of([name.replace(f"{TASK}.", "the task's ") for name in names], 3)


class StateFound(Exception):
    """On every rank: the last step was computed without knowing that it changes these, and must be run again."""

    def __init__(self, known: Sequence[str], new: Sequence[str]) -> None:
        super().__init__(
            f"note: A forward pass changes {shown(new)}. To keep track of that, the run starts again by itself, from "
            "its last checkpoint or its beginning."
        )
        self.new, self.names = new, [*known, *new]


class Disagreement(RunError):
    """All ranks raise it at the same step."""


def _advice(names: Sequence[str], rules: Mapping[str, str]) -> str:
    first_entries: dict[str, str] = {}
    for name in names:
        first_entries.setdefault(*name.split(".", 1))
    gathered = {name.partition(".")[0] for name in names if rules.get(name) == GATHER}
    lines = []
    if models := [model for model in first_entries if model != TASK and model not in gathered]:
        settings = " ".join(f"'models.{model}.state.gather=[*]'" for model in models)
        lines.append(
            f"For the result of one process, set {settings}, which calls a model on the rows of all ranks. It is "
            "cheaper to name there only the modules that change it."
        )
    for model in sorted(gathered):
        lines.append(f"models.{model}.state.gather must name a module whose own call changes it.")
    lines.append("What the loss itself changes, it can compute from models.total or models.gather.")
    model, entry = next(iter(first_entries.items()))
    key = f"the task's state_rules = {{'{entry}': RULE}}" if model == TASK else f"models.{model}.state.RULE=[{entry}]"
    lines.append(
        f"Or declare {key}, where RULE is sum for a count, mean for a running mean, max, min, same if it does not "
        "depend on the rows, or local if each rank should keep its own."
    )
    return "".join(f"\n{line}" for line in lines)


def disagreement(names: Sequence[str], rules: Mapping[str, str]) -> Disagreement:
    rule = rules.get(names[0])
    among = "ranks or micro-batches" if rule == SAME else "ranks"
    problem = f"A forward pass leaves other values in {shown(names)} on different {among}."
    return Disagreement(problem + _advice(names, rules))


def may_count_rows(names: Sequence[str]) -> RunError:
    problem = f"{shown(names)} grew by a multiple of one rank's rows, so it may be counting only those."
    return RunError(problem + _advice(names, {}))


def meets_padding(names: Sequence[str]) -> RunError:
    return RunError(f"XLA pads this short batch, and {shown(names)} would count the padding." + _advice(names, {}))
