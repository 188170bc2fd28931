"""The models' tensors as a checkpoint has them: in their global shapes and under their own names."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint import LoadPlanner, SavePlanner

from trainer.sharding.composite import Composite
from trainer.sharding.modules import persistent_buffers
from trainer.sharding.plan import ModelPlan

LiveState = dict[Any, dict[str, Any]]
"""What an optimizer or an average keeps for each of `Engine.parameters`, by entry (`exp_avg`, `step`, ...)."""
SavedState = dict[str, dict[str, Any]]
"""The same by the model's own parameter names, with tensors of their global shapes."""


class SavedTensors:
    """Made before the models are sharded. FSDP1 and XLA, which hold other tensors, have subclasses."""

    def __init__(
        self, root: Composite, plans: Mapping[str, ModelPlan], parameters: Callable[[str], dict[str, nn.Parameter]]
    ) -> None:
        self._plans, self._parameters = plans, parameters
        self.holds_bases = False
        """Whether the frozen weights beside an adapter are saved too."""
        self._trained = {tuple(name.split(".", 1)) for name, p in root.named_parameters() if p.requires_grad}
        self._buffer_homes: dict[str, dict[str, tuple[nn.Module, str]]] = {}
        for name, model in root.named_children():
            in_base = plans[name].traits.constant_buffers if plans[name].mode == "lora" else ()
            paths = {buffer: buffer.rpartition(".") for buffer in persistent_buffers(model) if buffer not in in_base}
            self._buffer_homes[name] = {
                key: (model.get_submodule(path), leaf) for key, (path, _, leaf) in paths.items()
            }

    def is_saved(self, model: str, name: str) -> bool:
        return self.holds_bases or (model, name) in self._trained or self._plans[model].mode != "lora"

    def weights(self, model: str) -> dict[str, torch.Tensor]:
        return {name: p.detach() for name, p in self._parameters(model).items() if self.is_saved(model, name)}

    def set_weights(self, model: str, weights: dict[str, torch.Tensor]) -> None:
        """Takes back the result of `weights` after a checkpoint was read into it. Views need nothing more."""

    def buffers(self, model: str) -> dict[str, torch.Tensor]:
        homes = self._buffer_homes[model].items()
        return {name: buffer for name, (module, leaf) in homes if (buffer := getattr(module, leaf)) is not None}

    def empty_like(self, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Room for state that is sharded like one of `weights` or `parameters`."""
        return torch.zeros_like(weight, dtype=dtype)

    def to_saved(self, model: str, state: LiveState) -> SavedState:
        return {name: dict(state[p]) for name, p in self._parameters(model).items() if state.get(p)}

    def to_live(self, model: str, state: SavedState) -> LiveState:
        return {p: state[name] for name, p in self._parameters(model).items() if name in state}

    def snapshot(self, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
        """Copies this rank's shards to host memory, where training cannot change them."""
        return {key: tensor.to("cpu", copy=True) for key, tensor in tensors.items()}

    def start_snapshot(self, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
        """Queues the copies, into pinned memory that torch keeps for the next time, and does not wait for them."""
        return {key: tensor.to("cpu", copy=True, non_blocking=True) for key, tensor in tensors.items()}

    def save_planner(self) -> SavePlanner | None:
        return None

    def load_planner(self) -> LoadPlanner | None:
        return None
