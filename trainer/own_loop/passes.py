"""Follows a loop's own lines: its calls of the models, which make up passes, and what it computes between them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any, cast
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from trainer.distributed.collectives import sum_over_ranks
from trainer.distributed.world import World
from trainer.errors import RunError
from trainer.own_loop.loader import Batches
from trainer.own_loop.options import called_by_the_user
from trainer.own_loop.ranks import agree, start_agreeing
from trainer.own_loop.updates import USE_BACKWARD
from trainer.sharding.entry import Caller, explained, tensors_in
from trainer.sharding.fsdp2 import Fsdp2Engine
from trainer.sharding.precision import MixedOperands, operands, outside_the_loss
from trainer.sharding.shards import local, sharded_like
from trainer.sharding.state.gathering import Rows
from trainer.sharding.state.phase import PhaseState
from trainer.sharding.state_rules import BATCH_NORM, LOCAL
from trainer.torch_internals import tree_map_only

_BACKWARD = (Tensor.backward, torch.autograd.backward)
_GRADIENT_HOOKS = ("register_hook", "register_post_accumulate_grad_hook")
_ASSIGNMENTS = ("__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
# DTensor would give one rank's part, a copy where a view is expected, or the same draws for every shard.
_NEED_WHOLE_TENSORS = {
    *("item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__", "__format__"),
    *("__getitem__", "__setitem__", "select", "narrow", "chunk", "split", "unbind", "diagonal"),
    *("normal_", "uniform_", "kaiming_uniform_", "bernoulli_", "rand_like", "randn_like"),
    *("view", "view_as", "reshape", "flatten", "squeeze"),
}


class Passes:
    def __init__(self, engine: Fsdp2Engine, batches: Batches) -> None:
        self._engine, self._batches, self._world = engine, batches, engine.world
        self._state: PhaseState | None = None
        """Of the pass that is open."""
        self._has_shared_state = False
        self._running: list[str] = []
        self._is_in_backward = self._has_inspected = False
        self._judged_counts: set[str] = set()
        self.in_graph: list[str] = []
        """The models whose calls a backward pass may now follow."""
        self.masters = {p for model in engine.root.trained for p in engine.trained_parameters(model)}
        engine.state.repeats_passes = False
        engine.root.updating = engine.root.trained
        engine.begin_micro_step(last=True)  # so that the loop finds whole gradients after each backward pass
        engine.run(lambda models: None)  # FSDP takes the first module that is called for the root
        engine.state.discovery.stop()
        for name, model in engine.root.named_children():
            # Outside the hooks, in which FSDP gathers.
            vars(model)["_call_impl"] = functools.partial(self._call, name, model._call_impl)
            model.forward = self._through_hooks(name, model.forward)

    def _through_hooks(self, name: str, forward: Caller) -> Caller:
        @functools.wraps(forward)
        def call(*args: Any, **kwargs: Any) -> Any:
            is_inside = name in self._running or self._is_in_backward
            return (forward if is_inside else self._engine.root[name])(*args, **kwargs)

        return call

    def _call(self, name: str, call: Caller, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_in_backward:  # a recomputation
            return call(*args, **kwargs)
        builds_graph = torch.is_grad_enabled()
        # What FSDP first gathers under inference mode could never train.
        with called_by_the_user(), torch.inference_mode(False), torch.set_grad_enabled(builds_graph):
            has_shared_state = self._shares_state(name)
            if has_shared_state or self._engine.plans[name].wrapped:
                agree(self._world, f"calls {name}")
            if name in self._running:
                return call(*args, **kwargs)
            self._has_shared_state |= has_shared_state
            inputs = tensors_in([*args, *kwargs.values()])
            builds_graph &= self._engine.plans[name].trained or any(tensor.requires_grad for tensor in inputs)
            try:
                output = self._run(name, functools.partial(call, *args, **kwargs), builds_graph=builds_graph)
            except BaseException:
                self._has_shared_state = False  # the other ranks may not have failed
                self._close_if_unused()
                raise
            if builds_graph and name not in self.in_graph:
                self.in_graph.append(name)
            self._close_if_unused()
            return output

    def _run(self, name: str, call: Callable[[], Any], *, builds_graph: bool) -> Any:
        engine = self._engine
        self._open()
        watching = nullcontext() if self._running else engine.state.around_pass([name])
        self._running.append(name)
        try:
            with explained(engine.plans, "fsdp2"), engine.calling(name, builds_graph=builds_graph), watching:
                return call()
        finally:
            self._running.pop()

    def _shares_state(self, name: str) -> bool:
        """Whether a call changes something that the ranks must combine."""
        if any(plan.written and plan.wrapped for plan in self._engine.plans.values()):
            return True  # each pass starts by gathering those
        rules = {rule for own, rule in self._engine.state.rules.items() if own.partition(".")[0] == name}
        if BATCH_NORM in rules and any(module.training for module in self._engine.root[name].modules()):
            return True
        return bool(rules - {BATCH_NORM, LOCAL} or self._engine.plans[name].gathered)

    def _open(self) -> None:
        self._batches.note_use()
        if self._state is None:
            if any(plan.recomputed for plan in self._engine.plans.values()):
                self._engine.state.note_changes_outside()
            self._engine.state.begin_step()
            self._state = PhaseState(self._engine.state)
        if not self._running:
            layout = self._batches.current()
            real = len(layout.span(0)) if layout else 1
            self._state.begin_pass(Rows(real, max(real, 1)), is_first=True)

    def _close_if_unused(self) -> None:
        if not (self.in_graph or self._running):
            self.close()

    def close(self) -> None:
        """Without a backward pass. The modules then hold their master weights, and nothing is gathered."""
        self._engine.abandon()
        self._engine.end_inference()
        self._combine_state()

    def _combine_state(self) -> None:
        state, tracker, layout = self._state, self._engine.state, self._batches.current()
        is_shared = self._has_shared_state
        self._state, self.in_graph, self._has_shared_state = None, [], False
        if state is None:
            return
        if is_shared:
            state.end_pass(self._batches.weight(layout), is_only=True)
            if differences := state.combine():
                tracker.agreement.refuse(differences)
            if layout and layout.samples >= 2 * layout.ranks > 2:  # or a count of calls would look like one of rows
                state.refuse_counts_of_rows(max(len(layout.span(0)), 1), None, self._judged_counts)
        tracker.commit()

    def roll_call(self, action: str, *, flag: bool = False) -> Callable[[], bool]:
        """As `start_agreeing`. Only replicas can go on meanwhile, since all else needs collectives at once."""
        agreed = start_agreeing(self._world, action, flag=flag, usage=self._engine.usage_checksum)
        if self._has_shared_state or any(plan.wrapped for plan in self._engine.plans.values()):
            agreed()
        return agreed

    def backward(self, loss: Tensor, *, retain_graph: bool) -> None:
        """`loss` is this rank's share of the global loss. Leaves the ranks' sum in the master weights' gradients."""
        engine = self._engine
        alike = [name for name in self.in_graph if engine.plans[name].trained and not engine.plans[name].skips_modules]
        action = f"calls backward after calling {', '.join(alike) or 'no trained model'} with gradients"
        has_found_state = self.roll_call(action, flag=bool(engine.state.discovery.found))
        engine.replicas.before_collective = has_found_state
        self._open()
        self._is_in_backward = True
        try:
            with explained(engine.plans, "fsdp2"):
                engine.retains_graph = retain_graph
                engine.backward(engine.end_calls(loss))
        finally:
            self._is_in_backward = False
        has_found_state()
        engine.finish_gradients()
        self._combine_state()
        if has_found_state() or not self._has_inspected:
            engine.state.learn(thoroughly=True)
            self._has_inspected = True

    def gradients(self, outputs: Sequence[Any], inputs: Sequence[Any], **options: Any) -> tuple[Any, ...]:
        """`torch.autograd.grad`. With respect to a weight, it is that of the mean over the global batch."""
        engine = self._engine
        with called_by_the_user():
            agree(self._world, "calls torch.autograd.grad")
            places = [engine.places_in_graph(each) for each in inputs]
            if any(places):
                options["allow_unused"] = True
            flat = [place for each, own in zip(inputs, places, strict=True) for place in own or [each]]
            self._is_in_backward = True
            try:
                with engine.differentiating():
                    found = iter(torch.autograd.grad(outputs, flat, **options))
            finally:
                self._is_in_backward = False
            return tuple(self._of_whole_batch([next(found) for _ in own]) if own else next(found) for own in places)

    def _of_whole_batch(self, parts: list[Tensor | None]) -> Tensor | None:
        if not (present := [part.float() for part in parts if part is not None]):
            return None
        own = torch.stack(present).sum(0) * self._batches.weight(self._batches.current())
        return sum_over_ranks(own) if self._world.dims.data_size > 1 else own


class UserCode(MixedOperands):
    """It stays on for the thread that has sharded, and is off inside the models and the core."""

    def __init__(self, world: World) -> None:
        super().__init__(world.device.type)
        self._world = world
        self.is_on = False
        self.loops: WeakSet[Passes] = WeakSet()
        self._sources: WeakKeyDictionary[torch.UntypedStorage, DTensor] = WeakKeyDictionary()
        """Of the gathered tensors."""
        self._with_gradients: dict[Tensor, DTensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func is torch.autograd.grad or func in _BACKWARD:
            return self._differentiate(func, args, kwargs)
        if name == "__set__" and func.__self__ is Tensor.data and isinstance(args[0], DTensor):
            # That would leave the shard as it is.
            func, name, args = Tensor.copy_, "copy_", (args[0].detach(), args[1].detach())
        if name == "__set__" and func.__self__ is Tensor.grad and isinstance(args[0], DTensor) and args[1] is not None:
            gradient = _own_part(gather_whole(args[1], self._world.device), args[0])
            return func(args[0], sharded_like(args[0], gradient))
        if name in _GRADIENT_HOOKS and any(args[0] in passes.masters for passes in self.loops):
            raise RunError("A hook on a parameter would never be called. Change its .grad after sharded.backward.")
        tensors = operands(args, kwargs)
        is_in_place = name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
        if any(isinstance(tensor, DTensor) for tensor in tensors):
            if name == "__reduce_ex__":
                raise RunError("This is one rank's shard. Save it with sharded.save, or from sharded.state_dict.")
            if name not in _NEED_WHOLE_TENSORS and _suit_the_shards(tensors, is_in_place=is_in_place):
                with suppress(RuntimeError, NotImplementedError):  # DTensor may lack a rule
                    return func(*args, **kwargs)
            args, kwargs = tree_map_only(DTensor, self.whole, (args, kwargs))
        targets = (
            operands((args or tuple(kwargs.values()))[:1] if is_in_place else [kwargs.get("out")], {})
            if self._sources
            else []
        )
        with ExitStack() as writes:
            for target in targets:
                if target.layout == torch.strided and target.untyped_storage() in self._sources:
                    writes.enter_context(self._writing_back(target))
            return super().__torch_function__(func, types, args, kwargs)

    def _differentiate(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        for passes in self.loops:
            if passes.in_graph and func in _BACKWARD:
                raise RunError(USE_BACKWARD)
            if passes.in_graph:
                return passes.gradients(*args, **kwargs)
        return func(*args, **kwargs)

    def whole(self, tensor: DTensor) -> Tensor:
        """A write to it reaches the shards, and so does its gradient."""
        agree(self._world, "computes with a sharded tensor")
        gathered = gather_whole(tensor, self._world.device).clone(memory_format=torch.contiguous_format)
        self._sources[gathered.untyped_storage()] = tensor
        if tensor.requires_grad and torch.is_grad_enabled():
            gathered.requires_grad_()
            gathered.register_post_accumulate_grad_hook(lambda leaf: self._with_gradients.update({leaf: tensor}))
        return gathered

    @contextmanager
    def _writing_back(self, view: Tensor) -> Iterator[None]:
        """Only the elements that change, since the view may be older than the last step."""
        source = self._sources[view.untyped_storage()]
        gathered = view.new_empty(0).set_(view.untyped_storage()).view(source.shape)
        before = gathered.clone()
        yield
        shard = local(source).detach()
        shard.copy_(torch.where(_own_part(gathered != before, source), _own_part(gathered, source), shard))

    def pass_gradients_on(self) -> None:
        """After the backward pass: inside it, FSDP adds to the same gradients on a stream of its own."""
        dims, sources, gradients = self._world.dims, [], []
        while self._with_gradients:
            leaf, source = self._with_gradients.popitem()
            mean, leaf.grad = dims.total(cast(Tensor, leaf.grad)) / dims.data_size, None
            sources.append(source.to(leaf.device))
            gradients.append(DTensor.from_local(mean, source.device_mesh))
        if sources:
            torch.autograd.backward(sources, gradients, retain_graph=True)


def _suit_the_shards(tensors: list[Tensor], *, is_in_place: bool) -> bool:
    if is_in_place and not isinstance(tensors[0], DTensor):
        return False
    return all(isinstance(each, DTensor) or not (each.ndim or each.requires_grad) for each in tensors)


def _own_part(whole: Tensor, like: DTensor) -> Tensor:
    return local(distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)).to(
        local(like).device, copy=True
    )


def gather_whole(tensor: Tensor, device: torch.device) -> Tensor:
    """A plain tensor stays where it is."""
    return cast(DTensor, tensor.detach().to(device)).full_tensor() if isinstance(tensor, DTensor) else tensor.detach()


def watch_user_code(engine: Fsdp2Engine, passes: Passes) -> UserCode:
    """One plain device in fp32 needs none of it."""
    mode = _mode_of(engine.world)
    if engine.world.size > 1 or any(plan.wrapped or plan.autocast for plan in engine.plans.values()):
        mode.loops.add(passes)
        if not mode.is_on:
            mode.__enter__().is_on = True
    with outside_the_loss():
        for master in passes.masters:
            if isinstance(master, DTensor):  # a gradient from the loop's own operators may have another placement
                master.register_hook(functools.partial(DTensor.redistribute, placements=master.placements))
    return mode


_mode_of = functools.cache(UserCode)
