"""The seam between a way of sharding and those that use it: the training loop, and checkpoints."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from itertools import repeat
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint import LoadPlanner, SavePlanner

from trainer.distributed.world import Runtime, World
from trainer.settings import FsdpConfig
from trainer.sharding.composite import Composite
from trainer.sharding.modules import WeightSource, home_of, persistent_buffers
from trainer.sharding.plan import ModelPlan
from trainer.sharding.precision import TORCH_DTYPES, MixedOperands
from trainer.sharding.replicas import for_each
from trainer.sharding.shards import gradients_of, local
from trainer.sharding.state.tracker import StateTracker

LiveState = dict[Any, dict[str, Any]]
"""What an optimizer or an average keeps for each of `Engine.parameters`, by entry (`exp_avg`, `step`, ...)."""
SavedState = dict[str, dict[str, Any]]
"""The same by the model's own parameter names, with tensors of their global shapes."""


class Engine(ABC):
    """Applies the plans to the root, and runs its passes. The defaults suit parameters that keep their global shapes.

    Moving tensors is left to `runtime`, what a pass changes to `state`, and a checkpoint's view to `saved`.
    """

    root: Composite
    plans: Mapping[str, ModelPlan]
    retains_graph = False
    shares_bases = False
    """Whether it obeys `ModelPlan.base_holder`."""

    def __init__(self, world: World, config: FsdpConfig) -> None:
        self.world, self.config = world, config
        self.runtime = Runtime(world)
        self._trained: dict[str, list[nn.Parameter]] = {}
        self.usage_checksum = 0
        """Differs between ranks that gave gradients to different parameters, where no collective would notice."""

    def unit_limit(self, all_parameters: int) -> int:
        """The most parameters of a stage that is one unit with the blocks inside it."""
        return 0

    def adapt(self, plan: ModelPlan) -> ModelPlan:
        """The plan as this engine will apply it."""
        return plan

    def check(self, root: Composite, plans: Mapping[str, ModelPlan]) -> None:  # noqa: B027 (most can apply any plan)
        """Refuses plans that this engine cannot apply."""

    def shard(self, root: Composite, plans: Mapping[str, ModelPlan], readers: Mapping[str, WeightSource]) -> None:
        """Shards a root whose parameters are on the meta device, and fills the models that have a reader."""
        self._adopt(root, plans)
        for name, reader in readers.items():
            reader.load_buffers(root[name])
        self._shard(readers)
        for model in plans:
            for name, master in self.parameters(model).items():
                self.state.extras.give_to_master(f"{model}.{name}", master)
        for reader in readers.values():
            reader.release()

    def _adopt(self, root: Composite, plans: Mapping[str, ModelPlan]) -> None:
        self.root, self.plans = root, plans
        if any(plan.autocast for plan in plans.values()):
            root.around_loss = MixedOperands(self.world.device.type)
        self.state = StateTracker(self.world, root, plans, self.parameters)
        self.saved = self._saved_tensors()
        for name in plans:
            root.compute_dtypes[name] = TORCH_DTYPES[plans[name].dtypes.compute]

    def _saved_tensors(self) -> "SavedTensors":
        return SavedTensors(self)

    @abstractmethod
    def _shard(self, readers: Mapping[str, WeightSource]) -> None: ...

    # Computing

    def run(self, *arguments: Any) -> Any:
        return self.root(*arguments)

    def forward(self, *arguments: Any) -> Any:
        """`run`, for a pass that `backward` follows."""
        return self.run(*arguments)

    def begin_micro_step(self, *, last: bool) -> None:  # noqa: B027 (most reduce gradients in every one)
        pass

    def backward(self, loss: torch.Tensor) -> None:
        """`loss` is this rank's share of the global loss. FSDP averages gradients over ranks, where we want the sum."""
        (loss * self.world.dims.data_size).backward(retain_graph=self.retains_graph)

    def abandon(self) -> None:  # noqa: B027 (most keep nothing between the two passes)
        """In place of `backward`, after a `forward` whose result is not used."""

    def finish_gradients(self) -> None:  # noqa: B027 (FSDP reduces them inside the backward pass)
        """Called after the last micro-step."""

    @abstractmethod
    def end_inference(self) -> None:
        """Frees what passes without a backward left gathered."""

    # Parameters

    def parameters(self, model: str) -> dict[str, nn.Parameter]:
        return dict(self.root[model].named_parameters())

    def trained_parameters(self, model: str) -> list[nn.Parameter]:
        if model not in self._trained:
            self._trained[model] = [p for p in self.parameters(model).values() if p.requires_grad]
        return self._trained[model]

    def trained_names(self, model: str) -> list[str]:
        return [name for name, parameter in self.parameters(model).items() if parameter.requires_grad]

    @torch.no_grad()
    def clamp(self, model: str, name: str, least: float, most: float) -> None:
        local(self.parameters(model)[name]).clamp_(least, most)

    def local_gradients(self, model: str) -> list[torch.Tensor]:
        return gradients_of(self.trained_parameters(model))[1]

    def has_gradients(self, model: str) -> bool:
        return bool(self.local_gradients(model))

    def zero_gradients(self) -> None:
        """Of all models: a phase also leaves gradients in those that it uses but does not update."""
        for model in (*self.root.trained, *self.root.averages):
            for_each(setattr, self.trained_parameters(model), repeat("grad"), repeat(None))


class SavedTensors:
    """The models' tensors as a checkpoint has them: in their global shapes and under their own names.

    Made before the models are sharded. FSDP1 and XLA, which hold other tensors, have subclasses.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        root, plans = engine.root, engine.plans
        self.holds_bases = False
        """Whether the frozen weights beside an adapter are saved too."""
        self._trained = {tuple(name.split(".", 1)) for name, p in root.named_parameters() if p.requires_grad}
        self._buffer_homes: dict[str, dict[str, tuple[nn.Module, str]]] = {}
        for name, model in root.named_children():
            in_base = plans[name].traits.constant_buffers if plans[name].mode == "lora" else ()
            saved = [buffer for buffer in persistent_buffers(model) if buffer not in in_base]
            self._buffer_homes[name] = {buffer: home_of(model, buffer) for buffer in saved}

    def is_saved(self, model: str, name: str) -> bool:
        return self.holds_bases or (model, name) in self._trained or self._engine.plans[model].mode != "lora"

    def weights(self, model: str) -> dict[str, torch.Tensor]:
        return {name: p.detach() for name, p in self._engine.parameters(model).items() if self.is_saved(model, name)}

    def set_weights(self, model: str, weights: dict[str, torch.Tensor]) -> None:
        """Takes back the result of `weights` after a checkpoint was read into it. Views need nothing more."""

    def buffers(self, model: str) -> dict[str, torch.Tensor]:
        homes = self._buffer_homes[model].items()
        return {name: buffer for name, (module, leaf) in homes if (buffer := getattr(module, leaf)) is not None}

    def empty_like(self, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Room for state that is sharded like one of `weights` or `parameters`."""
        return torch.zeros_like(weight, dtype=dtype)

    def to_saved(self, model: str, state: LiveState) -> SavedState:
        return {name: dict(state[p]) for name, p in self._engine.parameters(model).items() if state.get(p)}

    def to_live(self, model: str, state: SavedState) -> LiveState:
        return {p: state[name] for name, p in self._engine.parameters(model).items() if name in state}

    def snapshot(self, tensors: dict[str, torch.Tensor], *, pinned: bool = False) -> dict[str, Any]:
        """Copies this rank's shards to host memory, where training cannot change them.

        `pinned` memory, which torch keeps for the next time, lets it queue the copies and not wait for them.
        """
        return {key: tensor.to("cpu", copy=True, non_blocking=pinned) for key, tensor in tensors.items()}

    def save_planner(self) -> SavePlanner | None:
        return None

    def load_planner(self) -> LoadPlanner | None:
        return None
