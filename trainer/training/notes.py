"""The cases in which the layout changes a run's result by more than rounding. A run that has one says so."""

from collections.abc import Iterator

from torch import nn

from trainer.models.composite import Composite
from trainer.sharding.batch_norm import batch_norms

_RANDOM_RATES = ("dropout", "drop_prob", "drop_path", "layerdrop")


def layout_notes(root: Composite, *, accumulates: bool, pads: bool) -> Iterator[str]:
    """`pads` if the engine cannot leave the padding of a short batch out."""
    if names := [name for name in root.trained if any(map(_has_dropout, root[name].modules()))]:
        yield f"Dropout is on in {', '.join(names)}. Its masks depend on the devices and the micro-batch size."
    names = [name for name in root.trained if batch_norms(root[name])]
    if names and accumulates:
        yield (
            f"BatchNorm in {', '.join(names)} sees one micro-step's rows, not the whole batch, so the result depends "
            "on train.micro_batch_size."
        )
    if names and pads:
        yield f"BatchNorm in {', '.join(names)} also counts the rows that pad a short batch on this backend."


def _has_dropout(module: nn.Module) -> bool:
    if isinstance(module, nn.modules.dropout._DropoutNd):
        return module.p > 0
    return any(type(rate) is float and rate > 0 for name, rate in vars(module).items() if name.endswith(_RANDOM_RATES))
