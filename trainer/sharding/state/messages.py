"""What a run says about state."""

from collections.abc import Mapping, Sequence

from trainer.errors import RunError, some_of
from trainer.sharding.state.names import GATHER, SAME, TASK


def shown(names: Sequence[str]) -> str:
    return some_of([name.replace(f"{TASK}.", "the task's ") for name in names], 3)


class StateFound(Exception):
    """On every rank: the last step was computed without knowing that it changes these, and must be run again."""

    def __init__(self, known: Sequence[str], new: Sequence[str]) -> None:
        super().__init__(
            f"A forward pass changes {shown(new)}. The run starts again from its last checkpoint, or its beginning, "
            "and keeps track of that."
        )
        self.names = [*known, *new]


class Disagreement(RunError):
    """All ranks raise it at the same step."""


def _advice(name: str, rule: str | None = None) -> str:
    model, _, entry = name.partition(".")
    exact, example = "compute it in the loss from models.total or models.gather", f"models.{model}.state.sum=[{entry}]"
    if model == TASK:
        example = f"the task's state_rules = {{'{entry}': 'sum'}}"
    elif rule != GATHER:
        exact = (
            f"set 'models.{model}.state.gather=[*]', which calls {model} on the rows of all ranks, or name there only "
            f"the modules that change it. Or {exact}"
        )
    return (
        f"\nFor the result of one process, {exact}.\nOr declare how its changes combine, as in {example}: sum, mean, "
        "max or min; same if it does not depend on the rows; local if nothing that is learned depends on it."
    )


def disagreement(names: Sequence[str], rules: Mapping[str, str]) -> Disagreement:
    rule = rules.get(names[0])
    among = "ranks or micro-batches" if rule == SAME else "ranks"
    problem = f"A forward pass leaves other values in {shown(names)} on different {among}."
    return Disagreement(problem + _advice(names[0], rule))


def may_count_rows(names: Sequence[str]) -> RunError:
    problem = f"{shown(names)} grew by a multiple of one rank's rows, so it may be counting only those."
    return RunError(problem + _advice(names[0]))


def meets_padding(names: Sequence[str]) -> RunError:
    return RunError(f"XLA pads this short batch, and {shown(names)} would count the padding." + _advice(names[0]))
