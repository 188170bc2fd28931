"""Settings that save memory and change the result. `plan --budget` says what each would buy, and chooses none."""

import importlib.util
from collections.abc import Collection, Iterator, Mapping

from trainer.config.checks import Layout, check_config, value_of, with_layout
from trainer.config.optimizer_rules import check_options
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.sharding.plan import ModelPlan

_LEAST_SHARE = 0.1  # of all parameters, for a model to be worth its loss of precision
_ADAFACTOR: Layout = {"optimizer.name": "adafactor"}
_IN_BF16 = _ADAFACTOR | {"precision.master": "bf16"}
_IN_BACKWARD = _IN_BF16 | {"train.step_in_backward": True, "train.max_grad_norm": None}


def trades(config: Config, plans: Mapping[str, ModelPlan], fixed: Collection[str], devices: int) -> Iterator[Layout]:
    """From the mildest on. None changes a `fixed` key."""
    least = _LEAST_SHARE * sum(plan.parameters for plan in plans.values() if not plan.borrows_base)
    large = [plan for plan in plans.values() if plan.parameters >= least and not plan.ema_of]
    frozen = [plan.name for plan in large if plan.mode != "train" and not plan.quantize]
    candidates: list[Layout] = [{f"models.{name}.quantize": kind for name in frozen} for kind in ("int8", "nf4")]
    if any(plan.mode == "train" for plan in large):
        candidates += [{"optimizer.name": "adamw8bit"}] if importlib.util.find_spec("torchao") else []
        candidates += [_ADAFACTOR, _IN_BF16]
        can_step_in_backward = devices == 1 and all(plan.dtypes.compute != "fp16" for plan in plans.values())
        candidates += [_IN_BACKWARD] if can_step_in_backward else []
    offered: list[Layout] = [{}]
    for candidate in candidates:
        changes = {key: value for key, value in candidate.items() if value_of(config, key) != value}
        if changes not in offered and not changes.keys() & set(fixed) and _is_valid(with_layout(config, changes)):
            offered.append(changes)
            yield changes


def _is_valid(config: Config) -> bool:
    """The user's options may not suit another optimizer, and torchao may not be installed."""
    try:
        check_config(config)
        for name in config.trained_models:
            check_options(config, name)
    except InputError:
        return False
    return True
