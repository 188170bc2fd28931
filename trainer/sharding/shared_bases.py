"""Which copies of one base model hold its frozen weights only once."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from torch import nn

from trainer.sharding.modules import ADAPTER_NAME, base_name
from trainer.sharding.plan import ModelPlan


def share_bases(plans: Mapping[str, ModelPlan], origins: Mapping[str, str]) -> dict[str, ModelPlan]:
    """`origins` has, for each model that keeps its base weights as they are, the model whose files they come from."""
    groups = defaultdict(list)
    for name, origin in origins.items():
        plan = plans[name]
        groups[origin, plan.dtypes.compute, plan.quantize, plan.shards, plan.offload].append(name)
    holders = {name: group[0] for group in groups.values() if len(group) > 1 for name in group}
    return {name: replace(plan, base_holder=holders.get(name)) for name, plan in plans.items()}


def shared_parameters(model: nn.Module, holder: nn.Module) -> dict[nn.Parameter, nn.Parameter]:
    """For each frozen parameter of `model`, the same one in `holder`. Their adapters may be on other layers."""
    held = {base_name(name): p for name, p in holder.named_parameters() if not p.requires_grad and _is_base(name)}
    pairs = ((p, held.get(base_name(name))) for name, p in model.named_parameters() if _is_base(name))
    return {
        own: other
        for own, other in pairs
        if other is not None and not own.requires_grad and (own.shape, own.dtype) == (other.shape, other.dtype)
    }


def _is_base(name: str) -> bool:
    return not ADAPTER_NAME.fullmatch(name)
