"""The seam between the training loop and a way of sharding."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import repeat
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import LoadPlanner, SavePlanner

from trainer.distributed.world import World
from trainer.seeding import derive_seed
from trainer.sharding.autocast import MixedOperands
from trainer.sharding.buckets import for_each
from trainer.sharding.composite import Composite
from trainer.sharding.local_step import (
    LocalStep,
    SkipsOnDevice,
    gradients_of,
    is_fused,
    local_shards,
    parameters_of,
    same_draws_on_all_ranks,
    steps_locally,
    stock_step,
    told_of_inf,
)
from trainer.sharding.modules import persistent_buffers
from trainer.sharding.plan import ModelPlan
from trainer.sharding.precision import TORCH_DTYPES
from trainer.sharding.rounding import stochastic_rounding
from trainer.sharding.settings import FsdpConfig
from trainer.sharding.state.tracker import StateTracker
from trainer.sharding.weights import WeightSource

LiveState = dict[Any, dict[str, Any]]
"""What an optimizer or an average keeps for each of `Engine.parameters`, by entry (`exp_avg`, `step`, ...)."""
SavedState = dict[str, dict[str, Any]]
"""The same by the model's own parameter names, with tensors of their global shapes."""


class Engine(ABC):
    """Applies the plans to the root, and is the only part that knows what a shard looks like.

    The defaults suit an engine with one device a rank whose parameters keep their global shapes.
    """

    root: Composite
    plans: Mapping[str, ModelPlan]
    shares_bases = False
    """Whether it obeys `ModelPlan.base_holder`."""

    def __init__(self, world: World, config: FsdpConfig) -> None:
        self.world, self.config = world, config
        self._buffer_homes: dict[str, dict[str, tuple[nn.Module, str]]] = {}
        self._trained: dict[str, list[nn.Parameter]] = {}
        self._local_steps: WeakKeyDictionary[torch.optim.Optimizer, LocalStep] = WeakKeyDictionary()
        self._bf16_elements: WeakKeyDictionary[torch.optim.Optimizer, int | None] = WeakKeyDictionary()
        self._shared_seed = 0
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
        for name, model in root.named_children():
            root.compute_dtypes[name] = TORCH_DTYPES[plans[name].dtypes.compute]
            in_base = plans[name].traits.constant_buffers if plans[name].mode == "lora" else ()
            paths = {buffer: buffer.rpartition(".") for buffer in persistent_buffers(model) if buffer not in in_base}
            self._buffer_homes[name] = {
                key: (model.get_submodule(path), leaf) for key, (path, _, leaf) in paths.items()
            }

    @abstractmethod
    def _shard(self, readers: Mapping[str, WeightSource]) -> None: ...

    # Computing

    def run(self, *arguments: Any) -> Any:
        return self.root(*arguments)

    def forward(self, *arguments: Any) -> Any:
        """`run`, for a pass that `backward` follows."""
        return self.run(*arguments)

    def to_device(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.to(self.world.device, non_blocking=True)

    def to_host(self, batch: torch.Tensor) -> torch.Tensor:
        return batch.cpu()

    @abstractmethod
    def begin_micro_step(self, *, last: bool) -> None: ...

    def backward(self, loss: torch.Tensor) -> None:
        """`loss` is this rank's share of the global loss. FSDP averages gradients over ranks, where we want the sum."""
        (loss * self.world.size).backward()

    def abandon(self) -> None:  # noqa: B027 (most keep nothing between the two passes)
        """In place of `backward`, after a `forward` whose result is not used."""

    def finish_gradients(self) -> None:  # noqa: B027 (FSDP reduces them inside the backward pass)
        """Called after the last micro-step."""

    @abstractmethod
    def end_inference(self) -> None:
        """Frees what passes without a backward left gathered."""

    def total(self, values: torch.Tensor) -> torch.Tensor:
        """Sums what each rank computed over its own rows or shards."""
        if self.world.size > 1:
            dist.all_reduce(values)
        return values

    def read(self, scalars: Sequence[torch.Tensor]) -> list[float]:
        """Waits for the device."""
        return torch.stack(list(scalars)).tolist()

    def start_read(self, scalars: Sequence[torch.Tensor]) -> torch.Tensor:
        """A tensor on the host, which holds the values once the device has got this far."""
        return torch.stack(list(scalars)).to("cpu", non_blocking=True)

    def seed(self, seed: int) -> None:
        self._shared_seed = seed
        # `torch.manual_seed` formats a stack trace for each kind of accelerator that has not been started.
        torch.default_generator.manual_seed(own := derive_seed(seed, self.world.rank))
        if self.world.device.type != "cpu":
            torch.get_device_module(self.world.device).manual_seed(own)

    def flush(self) -> None:  # noqa: B027 (only lazy devices have anything to do)
        """Starts the work that has been queued."""

    def metrics(self) -> dict[str, float]:
        return {}

    # Updating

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
        self.local(self.parameters(model)[name]).clamp_(least, most)

    def local(self, tensor: torch.Tensor) -> torch.Tensor:
        """A plain view of this rank's part."""
        return local_shards([tensor])[0]

    def local_gradients(self, model: str) -> list[torch.Tensor]:
        return gradients_of(self.trained_parameters(model))[1]

    def copies(self, model: str) -> int:
        """How many ranks hold each shard of the model."""
        return self.world.size // self.plans[model].shards

    def has_gradients(self, model: str) -> bool:
        return bool(self.local_gradients(model))

    def squared_gradient_norm(self, model: str) -> torch.Tensor:
        """This rank's part: `total` of it is the model's squared norm, however the model is sharded."""
        gradients = list(filter(torch.Tensor.numel, self.local_gradients(model)))
        norm = self._norm(gradients) if gradients else torch.zeros((), device=self.world.device)
        return norm.to(self.world.device, torch.float32) ** 2 / self.copies(model)

    def _norm(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        return torch.stack(torch._foreach_norm(tensors)).norm()  # `get_total_norm` loops over them in Python

    def scale_gradients(self, model: str, factor: torch.Tensor) -> None:
        if gradients := self.local_gradients(model):
            torch._foreach_mul_(gradients, factor.to(gradients[0].device))

    def zero_gradients(self) -> None:
        """Of all models: a phase also leaves gradients in those that it uses but does not update."""
        for model in (*self.root.trained, *self.root.averages):
            for_each(setattr, self.trained_parameters(model), repeat("grad"), repeat(None))

    def preset_options(self, preset: str) -> dict[str, Any]:
        """The fastest implementation of a preset optimizer on this device."""
        return {"foreach": True} if preset == "sgd" else {"fused": True}

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer) -> None:  # noqa: B027
        """Called once, on a new optimizer."""

    def skips_on_device(self, model: str, optimizer: torch.optim.Optimizer) -> bool:
        """Whether `step` takes `found_inf`, and a tensor for `lr`."""
        return (is_fused(optimizer) or isinstance(optimizer, SkipsOnDevice)) and not self.plans[model].offload

    def step(
        self, optimizer: torch.optim.Optimizer, lr: float | torch.Tensor, found_inf: torch.Tensor | None = None
    ) -> None:
        """Changes nothing if `found_inf` is 1."""
        with self._rounding(optimizer), told_of_inf(optimizer, found_inf):
            if steps_locally(optimizer):
                self._local_steps.setdefault(optimizer, LocalStep())(optimizer, lr)
            else:
                with same_draws_on_all_ranks(self._next_shared_seed(), self.world.device):
                    stock_step(optimizer, lr)

    def _rounding(self, optimizer: torch.optim.Optimizer) -> AbstractContextManager[None]:
        """Its seed follows from the step's, so a resume needs no generator's state."""
        if optimizer not in self._bf16_elements:
            weights = [self.local(p) for p in parameters_of(optimizer) if p.dtype == torch.bfloat16]
            self._bf16_elements[optimizer] = sum(map(torch.numel, weights)) if weights else None
        elements = self._bf16_elements[optimizer]
        return nullcontext() if elements is None else stochastic_rounding(self._next_shared_seed(), elements)

    def _next_shared_seed(self) -> int:
        self._shared_seed = derive_seed(self._shared_seed, "optimizer")
        return self._shared_seed

    # Checkpoints. These tensors have their global shapes and the model's own names, whatever the engine holds.

    def is_saved(self, model: str, parameter: nn.Parameter) -> bool:
        return parameter.requires_grad or self.plans[model].mode != "lora"

    def weights(self, model: str) -> dict[str, torch.Tensor]:
        return {name: p.detach() for name, p in self.parameters(model).items() if self.is_saved(model, p)}

    def set_weights(self, model: str, weights: dict[str, torch.Tensor]) -> None:  # noqa: B027
        """Takes back the result of `weights` after a checkpoint was read into it. Views need nothing more."""

    def buffers(self, model: str) -> dict[str, torch.Tensor]:
        homes = self._buffer_homes[model].items()
        return {name: buffer for name, (module, leaf) in homes if (buffer := getattr(module, leaf)) is not None}

    def empty_like(self, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Room for state that is sharded like one of `weights` or `parameters`."""
        return torch.zeros_like(weight, dtype=dtype)

    def to_saved(self, model: str, state: LiveState) -> SavedState:
        return {name: dict(state[p]) for name, p in self.parameters(model).items() if state.get(p)}

    def to_live(self, model: str, state: SavedState) -> LiveState:
        return {p: state[name] for name, p in self.parameters(model).items() if name in state}

    def set_optimizer_state(self, optimizer: torch.optim.Optimizer, state: LiveState) -> None:
        by_index = {index: state[p] for index, p in enumerate(parameters_of(optimizer)) if p in state}
        # The optimizer knows which device each kind of entry belongs on.
        optimizer.load_state_dict({"state": by_index, "param_groups": optimizer.state_dict()["param_groups"]})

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
