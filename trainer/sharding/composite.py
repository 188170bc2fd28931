"""The root module. Every model is its child, and all computing goes through its `forward`."""

import functools
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from trainer.distributed.world import Runtime
from trainer.errors import InputError, RunError, nearest, some_of
from trainer.sharding.context_parallel import with_all_tokens
from trainer.sharding.whole_batch import WholeBatch


class Composite(nn.Module):
    """Named models, trained or frozen. Tasks reach them as `models["name"]`."""

    def __init__(
        self,
        models: dict[str, nn.Module],
        trained: Collection[str],
        runtime: Runtime,
        averages: Collection[str] = (),
    ) -> None:
        super().__init__()
        self.trained = tuple(trained)
        self.averages = tuple(averages)
        """Those with `ema_of` or `lora.frozen`. They are laid out as if they trained, and no phase updates them."""
        self.compute_dtypes: dict[str, torch.dtype] = {}
        """Tensors that a model is given inside a list or a dict are not cast for it."""
        self.updating: Collection[str] = ()
        """The models that the current phase updates."""
        self.skipping: Collection[str] = ()
        """Those that it does not use."""
        self.stopped: Collection[str] = ()
        """Trained models that are past their `stop_at`."""
        self.local_devices = runtime.world.dims.local_devices
        """How many devices this rank drives. The rows given to `to_device` must be a multiple of it."""
        self.to_device, self.to_host = runtime.to_device, runtime.to_host
        self._world = runtime.world
        self.whole_batch: WholeBatch | None = None
        self.around_pass: Callable[[], AbstractContextManager[Any]] = nullcontext
        self.around_loss: AbstractContextManager[Any] = nullcontext()
        for name, model in models.items():
            if not name.isidentifier() or hasattr(self, name):
                raise InputError(f"'{name}' cannot be a model's name.")
            # Parameters that a trained model fixes itself, such as sinusoidal tables, stay fixed.
            self.add_module(name, model if name in (*trained, *averages) else model.requires_grad_(False))

    def __getitem__(self, name: str) -> Any:
        return self.get_submodule(name)

    def within(self, name: str, compute: Callable[..., Any], *arguments: Any) -> Any:
        """`compute(model, *arguments)`, with the weights of the model that are in none of its blocks gathered."""
        return self[name](*arguments, _method=compute)[0].value

    def gather(self, rows: torch.Tensor) -> torch.Tensor:
        """From one row for each sample of this micro-batch, the rows of the whole global batch.

        They are in order, without padding, and differentiable.
        """
        return self._in_loss("gather").gather(rows)

    def total(self, values: torch.Tensor) -> torch.Tensor:
        """The sum of a tensor over all ranks and micro-batches of the global batch, in fp32 and with no gradient."""
        return self._in_loss("total").total(values)

    def largest_on_any_rank(self, count: int) -> int:
        """For a loop that calls a model, which all ranks must run equally often. All of them must ask."""
        return int(self._world.largest([count])[0])

    def _in_loss(self, method: str) -> WholeBatch:
        if self.whole_batch is None:
            raise RunError(f"models.{method} can be called only in a task's loss.")
        return self.whole_batch

    @contextmanager
    def tap(self, name: str, *paths: str) -> Iterator[dict[str, Any]]:
        """Yields a dict that gets the output of each of these modules of a model, by path, as they are called."""
        outputs: dict[str, Any] = {}
        with ExitStack() as hooks:
            for path in paths:
                try:
                    module = self[name].get_submodule(path)
                except AttributeError:
                    nearby = nearest(path, dict(self[name].named_modules()))
                    raise InputError(f"{name} has no module '{path}'. The nearest is '{nearby}'.") from None
                hooks.enter_context(module.register_forward_hook(functools.partial(_keep_output, outputs, path)))
            yield outputs
        if missed := [path for path in paths if path not in outputs]:
            raise RunError(
                f"{some_of(missed)} of {name} was not called inside models.tap. A module inside a compiled block "
                f"needs models.{name}.compile=false."
            )

    def train(self, mode: bool = True) -> "Composite":
        """Frozen and stopped models always stay in evaluation mode."""
        self.training = mode
        for name, model in self.named_children():
            model.train(mode and name in self.trained and name not in self.stopped)
        return self

    def forward(self, compute: Callable[..., Any], *arguments: Any) -> Any:
        with self.around_pass(), self.around_loss:
            return compute(self, *arguments)


def _keep_output(outputs: dict[str, Any], path: str, module: nn.Module, inputs: Any, output: Any) -> None:
    outputs[path] = with_all_tokens(path, output)
