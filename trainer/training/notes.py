"""What a run says if the layout changes its result by more than rounding, or costs it a copy."""

from collections.abc import Iterator, Sequence

from torch import nn

from trainer.config.schema import Config
from trainer.sharding.composite import Composite
from trainer.sharding.state.messages import shown
from trainer.torch_internals import Dropout
from trainer.training.assembly import Blueprint

_RANDOM_RATES = ("dropout", "drop_prob", "drop_path", "layerdrop")
RANDOM_DRAWS_NOTE = (
    "The loss or a model draws random numbers from a global generator, as dropout and torch.randn_like do. They depend "
    "on the devices and the micro-batch size. Those that `prepare` takes from `draws` do not."
)


def start_notes(config: Config, blueprint: Blueprint, *, accumulates: bool) -> Iterator[str]:
    holders: dict[str, str] = {}
    needs = "the same dtype, quantize, strategy and offload" if blueprint.engine.shares_bases else "the FSDP2 engine"
    for name, plan in blueprint.plans.items():
        if plan.mode == "train" or plan.borrows_base:
            continue
        if (first := holders.setdefault(config.origin_of(name), name)) != name:
            yield f"{name} and {first} each hold the same frozen weights. Holding them once needs {needs}."

    if config.precision.master == "bf16":
        yield "The bf16 master weights and their optimizer state are rounded at random. The draws depend on the layout."
    optimizers = {name: config.optimizer_for(name) for name in config.trained_models}
    if names := [name for name, own in optimizers.items() if own.name == "adamw8bit" and not own._target_]:
        yield f"The 8-bit optimizer state of {', '.join(names)} is quantised in blocks that depend on the layout."

    if names := with_dropout(blueprint.root):
        yield f"Dropout is on in {', '.join(names)}. Its masks depend on the devices and the micro-batch size."
    if accumulates and blueprint.with_batch_norm:
        yield (
            f"BatchNorm in {', '.join(blueprint.with_batch_norm)} sees one micro-step's rows, not the whole batch, so "
            "the result depends on train.micro_batch_size."
        )


def running_state_note(names: Sequence[str]) -> str:
    return (
        f"Each micro-step changes {shown(names)}, as under accumulation in plain PyTorch, so the result depends on "
        "train.micro_batch_size. State that is declared as sum, mean, max, min or same does not."
    )


def with_dropout(root: Composite) -> list[str]:
    return [name for name in root.trained if any(map(_has_dropout, root[name].modules()))]


def _has_dropout(module: nn.Module) -> bool:
    if isinstance(module, Dropout):
        return module.p > 0
    return any(type(rate) is float and rate > 0 for name, rate in vars(module).items() if name.endswith(_RANDOM_RATES))
