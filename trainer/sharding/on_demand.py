"""Sharded weights are there whenever plain PyTorch would have them.

FSDP gathers a unit when it is called, and again when the gradient of its output arrives. A unit that is needed at any
other time is *held*: gathered at once, and neither freed nor reduced until the backward pass ends. That happens when

- an operator meets one of its parameters outside its call (the module holds a `StandIn` then);
- it returns a view of a parameter;
- `torch.func.functional_call` has put other tensors in place of its parameters;
- a backward pass enters it elsewhere than by its output, as for a loss on an inner feature;
- a backward pass inside the loss goes through it, as for a gradient penalty.
"""

import bisect
import functools
import logging
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from trainer.sharding import autograd_graph
from trainer.sharding.fsdp2_internals import Fsdp2Unit, unnoticed_by_fsdp
from trainer.sharding.precision import outside_the_loss
from trainer.sharding.stand_in import StandIn, Watch
from trainer.sharding.state.tracker import StateTracker
from trainer.torch_internals import is_under_functorch, tree_leaves

_MOST_KNOWN_GRAPHS = 256

log = logging.getLogger(__name__)


@dataclass
class _Call:
    """Of a unit. It made the autograd nodes from `first` to below `end`."""

    unit: Fsdp2Unit
    first: int
    watch: Watch | None
    end: float = math.inf
    outputs: tuple[int, ...] = ()
    lives: tuple[Callable[[], object], ...] = ()

    def last_of(self, numbers: Sequence[int]) -> int | None:
        """Of its nodes among these ascending numbers, the one that runs first."""
        at = bisect.bisect_left(numbers, self.end)
        return numbers[at - 1] if at and numbers[at - 1] >= self.first else None


class OnDemand:
    def __init__(self, root: nn.Module, units: Sequence[Fsdp2Unit], state: StateTracker) -> None:
        self._root, self._units, self._state, self._device = root, units, state, state.world.device
        self._stand_ins: dict[Fsdp2Unit, list[torch.Tensor]] = {}
        self._shards: dict[Fsdp2Unit, list[nn.Parameter]] = {}
        self._calls: list[_Call] = []
        self._open_calls: list[_Call] = []
        self._held: list[Fsdp2Unit] = []
        self._in_pass: set[Fsdp2Unit] = set()
        """Those whose modules hold stand-ins while they are not gathered."""
        self._is_in_forward = False
        self._ever_held: set[Fsdp2Unit] = set()
        self._first_node = 0
        self._plain_graphs: set[Hashable] = set()
        self._has_met_inner_feature = False
        self._log_once = functools.cache(log.info)
        for unit in units:
            hooks = self._before_call, self._after_call, self._on_freed
            unit.watch(*(functools.partial(hook, unit) for hook in hooks))
        if units:  # after FSDP's own hook, whose first call looks at the shards
            root.register_forward_pre_hook(lambda *_: self._start_pass(units))

    @contextmanager
    def forward(self) -> Iterator[None]:
        """Around the root's call. `end_pass` must follow, after the backward pass if there is one."""
        was_in_forward, self._is_in_forward = self._is_in_forward, True
        try:
            is_outermost = self._units and not was_in_forward
            with autograd_graph.around_backward_passes(self._inner_backward) if is_outermost else nullcontext():
                yield
        finally:
            self._is_in_forward = was_in_forward
        for unit in self._in_pass:  # the loss may have given a module a new parameter
            replaced = unit.substitutes(self._stand_ins[unit])
            self._state.discovery.note_parameters([(unit.tables[at], unit.names[at]) for at, _ in replaced])

    @contextmanager
    def part_of_forward(self, models: Collection[str]) -> Iterator[None]:
        """For a pass that does not go through the root. Between its parts, the modules hold their shards."""
        units = [unit for unit in self._units if unit.plan.name in models]
        self._start_pass(units)
        try:
            with self.forward():
                yield
        finally:
            self._in_pass.difference_update(units)
            for unit in units:
                unit.install(self._shards[unit])

    def hold_for_earlier_passes(self, loss: torch.Tensor) -> None:
        """A graph may reach back into a pass that has ended, as a GAN's does if it uses its fakes twice."""
        freed = [unit for unit in self._units if unit in self._ever_held and not unit.is_held]
        if freed and autograd_graph.numbers_run([loss])[0] < self._first_node:
            for unit in freed:
                self._hold(unit, "the loss uses results of an earlier pass")

    def before_backward(self, loss: torch.Tensor) -> None:
        if self._units:
            self._hold_units_entered_inside(loss)
            autograd_graph.at_end_of_backward(loss, self._release)

    def end_pass(self) -> None:
        for unit in self._release():
            unit.free()
        self._in_pass, self._calls, self._open_calls = set(), [], []
        self._first_node = autograd_graph.next_number()
        for unit in self._units:
            unit.show_own_tensors()

    def _start_pass(self, units: Sequence[Fsdp2Unit]) -> None:
        self._in_pass.update(units)
        for unit in units:
            if unit not in self._stand_ins:
                self._make_stand_ins(unit)
            if unit.is_held:
                unit.show_own_tensors()
            elif unit.plan.skips_modules:  # the ranks may call different units, which must then need no collective
                self._hold(unit, "it may skip modules")
            else:
                unit.install(self._stand_ins[unit])

    def _make_stand_ins(self, unit: Fsdp2Unit) -> None:
        self._shards[unit] = unit.sharded()
        self._stand_ins[unit] = [
            StandIn.of(shard, dtype, self._device, functools.partial(self._gather, unit, index))
            for index, (shard, dtype) in enumerate(zip(unit.sharded(), unit.compute_dtypes(), strict=True))
        ]
        unit.install(self._stand_ins[unit])
        self._state.extras.give(unit.tables, unit.names)

    def _on_freed(self, unit: Fsdp2Unit) -> None:
        if unit in self._in_pass:
            unit.install(self._stand_ins[unit])

    def _gather(self, unit: Fsdp2Unit, index: int) -> torch.Tensor:
        if unit not in self._in_pass:  # a task has kept the stand-in
            return self._shards[unit][index]
        self._hold(unit, "a parameter is used outside the call of its unit")
        return unit.gathered(index)

    def _hold(self, unit: Fsdp2Unit, reason: str) -> None:
        if unit.is_held:
            return
        substitutes = unit.substitutes(self._stand_ins[unit])
        unit.hold()
        if self._is_in_forward:
            self._state.watch(unit.tables, unit.names)
        unit.put_back(substitutes)
        self._held.append(unit)
        self._ever_held.add(unit)
        self._log_once("Units of %s stay gathered until the end of the pass: %s", unit.plan.name, reason)

    def _release(self) -> list[Fsdp2Unit]:
        held, self._held = self._held, []
        for unit in held:
            unit.release()
        return held

    def _before_call(self, unit: Fsdp2Unit, gather: Callable[..., Any], *arguments: Any) -> Any:
        with outside_the_loss():
            substitutes = unit.substitutes(self._stand_ins[unit]) if self._is_in_forward else []
            if substitutes:
                self._hold(unit, "functional_call gives them other tensors")
            inputs = gather(*arguments)
            unit.show_own_tensors()
            if substitutes:
                unit.put_back(substitutes)
            if self._is_in_forward:
                watch = None if unit.is_held else self._state.watch(unit.tables, unit.names)
                self._open_calls.append(_Call(unit, autograd_graph.next_number(), watch))
        return inputs

    def _after_call(self, unit: Fsdp2Unit, free: Callable[..., Any], *arguments: Any) -> Any:
        with outside_the_loss():
            if self._is_in_forward:
                self._close_call(unit, list(filter(_is_plain_tensor, tree_leaves(arguments[-1]))))
            output = free(*arguments)
        # A unit that keeps its weights after its call may still free them in the middle of the backward pass.
        if self._is_in_forward and not (unit.is_sharded or unit.is_held):
            unit.install(self._stand_ins[unit])
        return output

    def _close_call(self, unit: Fsdp2Unit, outputs: list[torch.Tensor]) -> None:
        if any(_is_parameter(tensor) or _is_parameter(tensor._base) for tensor in outputs):
            self._hold(unit, "a unit returns a view of a parameter")
        call = self._open_calls.pop()
        while call.unit is not unit:  # an inner call raised an error that the model caught
            call = self._open_calls.pop()
        if call.watch:
            self._state.close(call.watch)
        call.end = autograd_graph.next_number()
        if call.end > call.first:
            nodes = [tensor.grad_fn for tensor in outputs if tensor.grad_fn]
            call.outputs = tuple(map(autograd_graph.number_of, nodes))
            call.lives = tuple(map(autograd_graph.liveness, nodes))
            self._calls.append(call)

    @contextmanager
    def _inner_backward(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> Iterator[None]:
        with outside_the_loss():
            # The graph of a `torch.func` transform cannot be walked, so it may go through any unit.
            is_opaque = is_under_functorch()
            numbers = [] if is_opaque else autograd_graph.numbers_run(outputs, inputs)
            for call in (*self._calls, *self._open_calls):
                if is_opaque or call.last_of(numbers) is not None:
                    self._hold(call.unit, "the loss takes a gradient through them")
            self._is_in_forward = False  # activation checkpointing may call units again
            try:
                with unnoticed_by_fsdp(self._root):
                    yield
            finally:
                self._is_in_forward = True

    def _hold_units_entered_inside(self, loss: torch.Tensor) -> None:
        """Walking the graph takes milliseconds, so a job that has never needed this walks each kind of graph once."""
        if not self._calls:
            return
        alive = tuple((call.unit, *(life() is None for life in call.lives)) for call in self._calls)
        graph = autograd_graph.next_number() - self._calls[0].first, alive
        if graph in self._plain_graphs and not self._has_met_inner_feature:
            return
        numbers = autograd_graph.numbers_run([loss])
        for call in self._calls:
            if (entry := call.last_of(numbers)) is not None and entry not in call.outputs:
                self._hold(call.unit, "the loss reads a feature from inside them")
                self._has_met_inner_feature = True
        if len(self._plain_graphs) >= _MOST_KNOWN_GRAPHS:
            self._plain_graphs.clear()
        self._plain_graphs.add(graph)


def _is_parameter(value: Any) -> bool:
    return issubclass(type(value), nn.Parameter) and not isinstance(value, StandIn)


def _is_plain_tensor(value: Any) -> bool:
    return type(value) is torch.Tensor or _is_parameter(value)
