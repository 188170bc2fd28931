"""`trainer.shard`, and the object that a loop calls in place of `backward`, `step` and `torch.save`."""

import functools
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from trainer.distributed.collectives import sum_over_ranks
from trainer.distributed.devices import default_precision, resolve_backend
from trainer.errors import InputError, RunError, suggest
from trainer.fields import checked
from trainer.own_loop.checkpoints import Checkpoints
from trainer.own_loop.live_models import check_models, shard_models
from trainer.own_loop.loader import Batches, Loader
from trainer.own_loop.options import as_list, by_model, called_by_the_user, sharding_of
from trainer.own_loop.passes import Passes, gather_whole, watch_user_code
from trainer.own_loop.ranks import agree, join
from trainer.own_loop.updates import Updates
from trainer.settings import DTYPES, BackendConfig, CheckpointConfig
from trainer.sharding.fsdp2 import Fsdp2Engine
from trainer.sharding.whole_batch import placed_among

T = TypeVar("T")
ByModel: TypeAlias = T | Mapping[str, T]
Number = TypeVar("Number", Tensor, float)


def shard(
    models: Mapping[str, nn.Module],
    *,
    precision: str = "fp32",
    strategy: ByModel[str] = "full",
    wrap_policy: ByModel[str] = "layer",
    wrap_classes: ByModel[Sequence[str | type]] | None = None,
    min_params: ByModel[int] | None = None,
    activation_checkpointing: ByModel[bool] = False,
    offload: ByModel[bool] = False,
    compile: ByModel[bool] = False,
    find_unused_parameters: ByModel[bool] | None = None,
    methods: Mapping[str, Sequence[str]] | None = None,
    state: Mapping[str, Mapping[str, Sequence[str]]] | None = None,
    written: Mapping[str, Sequence[str]] | None = None,
    group_size: int | None = None,
    device: str = "auto",
    keep_checkpoints: int | None = 3,
    save_frozen: bool = True,
    asynchronous_checkpoints: bool = False,
    stall_seconds: float = 600.0,
    shared_memory: bool = True,
) -> "Sharded":
    """Shards the modules in place, over the ranks that torchrun has started, or in this one process.

    What does not require gradients is frozen. Make the optimizers afterwards. docs/own-loop.md has each argument.
    """
    with called_by_the_user():
        check_models(models)
        checked("precision", precision, str, {"choices": ("auto", *DTYPES)})
        checked("group_size", group_size, int | None, {"least": 1})
        checked("keep_checkpoints", keep_checkpoints, int | None, {"least": 1})
        checked("stall_seconds", stall_seconds, float, {"least": 1})
        arguments = {
            "strategy": strategy,
            "wrap_policy": wrap_policy,
            "wrap_classes": wrap_classes,
            "min_params": min_params,
            "activation_checkpointing": activation_checkpointing,
            "offload": offload,
            "compile": compile,
            "find_unused_parameters": find_unused_parameters,
            "state": state,
        }
        of_models = {argument: by_model(argument, value, models) for argument, value in arguments.items()}
        options = {name: sharding_of(name, of_models) for name in models}
        if group_size and not any(own.strategy == "hybrid" for own in options.values()):
            raise InputError('group_size has no effect: no model has strategy="hybrid".')
        if min_params and not any(own.wrap.policy == "size" for own in options.values()):
            raise InputError('min_params has no effect: no model has wrap_policy="size".')
        world = join(
            _backend(device), stall_seconds, shared_memory=shared_memory, saves_in_background=asynchronous_checkpoints
        )
        agree(world, f"shards {', '.join(models)}")
        precision = default_precision(world.device) if precision == "auto" else precision
        with world.watchdog.patient():
            engine = shard_models(
                models,
                world,
                options,
                precision=precision,
                group_size=group_size,
                methods=_lists("methods", methods, models),
                written=_lists("written", written, models),
            )
        saving = CheckpointConfig(keep=keep_checkpoints, asynchronous=asynchronous_checkpoints)
    return Sharded(engine, saving, scales_loss=precision == "fp16", save_frozen=save_frozen)


def _backend(device: str) -> str:
    name = checked("device", str(device), str, {"choices": ("auto", "cpu", "cuda", "xla")})
    if name == "cuda" and not torch.cuda.device_count():
        raise InputError(f"device='cuda', but torch {torch.__version__} sees no GPU.")
    backend = resolve_backend(BackendConfig(name=name))
    if backend == "xla":
        raise InputError(
            "trainer.shard does not run on XLA. On a TPU, write the loss as a trainer.Task and run it with "
            "backend=xla. For this machine's CPU, give device='cpu'."
        )
    return backend


def _lists(argument: str, value: Any, models: Mapping[str, nn.Module]) -> dict[str, list[str]]:
    return {name: as_list(own) for name, own in by_model(argument, value or {}, models).items()}


class Sharded:
    """Every rank calls its methods, and the models, in the same order."""

    def __init__(self, engine: Fsdp2Engine, saving: CheckpointConfig, *, scales_loss: bool, save_frozen: bool) -> None:
        self._engine, self._world = engine, engine.world
        self.device, self.is_main = engine.world.device, engine.world.is_main
        self._batches = Batches(engine.world.dims, self.device)
        with called_by_the_user():
            self._passes = Passes(engine, self._batches)
        self._user_code = watch_user_code(engine, self._passes)
        self._updates = Updates(engine, scales_loss=scales_loss)
        saved_models = list(engine.plans if save_frozen else engine.root.trained)
        engine.saved.holds_bases = save_frozen
        self._checkpoints = Checkpoints(engine, saving, saved_models, self._updates.models_of)

    @property
    def steps(self) -> int:
        """How often `step` has been called. A checkpoint holds it."""
        return self._updates.steps

    def loader(self, dataloader: DataLoader) -> Loader:
        """This rank's rows of each batch that `dataloader` gives in one process, on the device."""
        return Loader(dataloader, self._engine.runtime, self._batches)

    def backward(self, loss: Tensor, *, count: Tensor | float | None = None, retain_graph: bool = False) -> None:
        """Adds the gradients of the mean over the global batch.

        `loss` is the mean over this rank's rows, or over `count` other things, such as its tokens.
        """
        with called_by_the_user():
            if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
                raise RunError("sharded.backward takes the mean loss: a tensor with one value, that has a gradient.")
            loss = self._user_code.whole(loss) if isinstance(loss, DTensor) else loss
            self._batches.refuse_ambiguity()
            self._note_random_draws()
            with self._updates.adding_gradients() as loss_scale:
                self._passes.backward(loss.float() * self._weight(count) * loss_scale, retain_graph=retain_graph)
                self._user_code.pass_gradients_on()

    def step(
        self,
        optimizer: Optimizer | Iterable[Optimizer],
        max_grad_norm: float | None = None,
        *,
        keep_other_gradients: bool = False,
    ) -> Tensor | None:
        """Clips, steps, and clears the gradients. Returns their norm, if it has clipped or the precision is fp16.

        What the backward pass has left in models that no optimizer steps now, as a generator's loss does in its
        discriminator, is dropped at the next one, unless `keep_other_gradients`.
        """
        with called_by_the_user():
            checked("max_grad_norm", max_grad_norm, float | None, {"above": 0, "unlimited": True})
            agreed = self._passes.roll_call("calls step")
            self._passes.close()
            norm = self._updates.step(as_list(optimizer), max_grad_norm, keeps_others=keep_other_gradients)
            agreed()
            return norm

    def mean(self, value: Number, *, count: Tensor | float | None = None) -> Number:
        """From a mean over this rank's rows, or over `count` things, that over the global batch. It has no gradient."""
        with called_by_the_user():
            agree(self._world, "calls mean")
            self._batches.refuse_ambiguity(among_loaders=False)
            if count is not None:
                self._batches.refuse_totals_with_padding()
            own = self._on_device(value)
            weight = self._on_device(self._weight(count))
            total = self._world.dims.total(torch.where(weight > 0, own * weight, 0.0))  # a mean of nothing is NaN
            return total if isinstance(value, Tensor) else total.item()

    def gather(self, rows: Tensor) -> Tensor:
        """From this rank's rows, those of the global batch: in order, without padding, and differentiable."""
        with called_by_the_user():
            agree(self._world, "calls gather")
            real = rows if self._batches.weight(self._batches.current()) else rows[:0]
            shapes = self._world.gather(list(real.shape))
            if any(shape[1:] != shapes[0][1:] for shape in shapes):
                raise RunError(f"sharded.gather was given the shapes {shapes}. Pad the rows to one shape on all ranks.")
            counts = [shape[0] for shape in shapes]
            self._batches.refuse_totals_with_padding(sum(counts))
            placed = placed_among(real.to(self.device), sum(counts[: self._world.dims.data_rank]), sum(counts))
            return (sum_over_ranks(placed) if len(counts) > 1 else placed).to(rows.device, rows.dtype)

    def print(self, *values: Any, **options: Any) -> None:
        """On the main rank only."""
        if self.is_main:
            print(*values, **options)

    def _weight(self, count: Tensor | float | None) -> Tensor | float:
        weight = self._batches.weight(self._batches.current())
        if count is None:
            return weight
        agree(self._world, "gives a count")
        own = self._on_device(count) * (weight > 0)
        return own / self._world.dims.total(own.clone()).clamp(min=1e-30)

    def _on_device(self, value: Tensor | float) -> Tensor:
        if isinstance(value, Tensor):
            return value.detach().to(self.device, torch.float32)
        return torch.full((), float(value), device=self.device)  # a copy from the host would wait for the device

    def _note_random_draws(self) -> None:
        if self._batches.has_drawn() and self.is_main:
            warnings.warn(
                "The loop or a model draws from a global generator, as dropout and torch.randn_like do. Those "
                "numbers depend on the number of ranks.",
                stacklevel=3,
            )

    def _between_passes(self, action: str) -> None:
        self._passes.roll_call(action)()
        self._passes.close()

    def save(self, folder: str | os.PathLike[str], **state: Any) -> None:
        """Adds a checkpoint of the models, and of each dict or object with a `state_dict`, to a folder or a URL."""
        with called_by_the_user():
            self._between_passes(f"saves to {folder}")
            self._engine.state.note_changes_outside()
            self._checkpoints.save(str(folder), self.steps, state, self._updates.state_dict())

    def load(self, folder: str | os.PathLike[str], **state: Any) -> bool:
        """From the newest checkpoint in the folder, however many ranks have saved it. False if there is none."""
        with called_by_the_user():
            self._between_passes(f"loads from {folder}")
            values = self._checkpoints.load(str(folder), state)
            if values is not None:
                self._updates.load_state_dict(values)
            return values is not None

    def wait(self) -> None:
        """Until an asynchronous checkpoint is written. The end of the script waits too."""
        with called_by_the_user():
            self._checkpoints.wait()

    def state_dict(self, name: str) -> dict[str, Any]:
        """A copy of that model's whole state dict, on the main rank's host. It is empty on the other ranks."""
        with called_by_the_user():
            if name not in self._engine.plans:
                raise InputError(f"There is no model '{name}'. {suggest(name, self._engine.plans)}")
            self._between_passes(f"asks for the state dict of {name}")
            scalars = self._engine.plans[name].scalars
            copy = functools.cache(self._on_main_host)  # tied weights stay tied
            live = self._engine.root[name].state_dict(keep_vars=True)
            result = {key: copy(value) if isinstance(value, Tensor) else value for key, value in live.items()}
            return {key: v.reshape(()) if key in scalars else v for key, v in result.items()} if self.is_main else {}

    def _on_main_host(self, tensor: Tensor) -> Any:
        gathered = gather_whole(tensor, self.device)
        return gathered.to("cpu", copy=True) if self.is_main else None
