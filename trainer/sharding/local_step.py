"""Steps an element-wise optimizer on plain local shards.

On DTensors, each operator first works out the sharding of every tensor in its lists, on the host and in every step.
"""

from collections import defaultdict
from typing import Any

import torch
from torch.distributed.tensor import DTensor

ELEMENT_WISE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)


@torch.no_grad()
def step_on_local_shards(optimizer: torch.optim.Optimizer) -> None:
    """Before and after, the optimizer holds DTensors, which is what checkpoints read and write."""
    [group], state = optimizer.param_groups, optimizer.state
    parameters = group["params"]
    shards = {parameter: parameter.to_local().detach() for parameter in parameters if parameter.grad is not None}
    local_state: defaultdict[torch.Tensor, Any] = defaultdict(dict)
    for parameter, shard in shards.items():
        shard.grad = parameter.grad.to_local()
        local_state[shard] = {entry: _local(value) for entry, value in state.get(parameter, {}).items()}
    group["params"], optimizer.state = list(shards.values()), local_state
    try:
        optimizer.step()
    finally:
        group["params"], optimizer.state = parameters, state
    for parameter, shard in shards.items():
        if not state.get(parameter):  # later steps update the entries in place
            state[parameter] = {
                entry: value if entry == "step" else _sharded_like(parameter, value)
                for entry, value in local_state[shard].items()
            }


def _local(value: Any) -> Any:
    return value.to_local() if isinstance(value, DTensor) else value


def _sharded_like(parameter: DTensor, shard: torch.Tensor) -> DTensor:
    """As FSDP wraps its gradients. `DTensor.from_local` would move offloaded state to the device."""
    return DTensor(shard, parameter._spec, requires_grad=False)
