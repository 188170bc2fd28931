"""Offload of frozen weights that are not sharded: they stay in pinned host memory, and visit the device by block.

A block's weights are copied while the block before it computes. They are never copied back, and autograd does not keep
them: it saves where a weight comes from, and the backward pass fetches the blocks again in reverse order.
"""

import functools
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from operator import setitem
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from trainer.distributed.pinned import Upload
from trainer.sharding import autograd_graph
from trainer.sharding.entry import Caller
from trainer.sharding.modules import is_inside, paths_by_parameter
from trainer.sharding.plan import REST, ModelPlan
from trainer.sharding.precision import outside_the_loss
from trainer.sharding.replicas import Homes, for_each, homes_of
from trainer.sharding.stand_in import StandIn
from trainer.sharding.state.tracker import StateTracker
from trainer.torch_internals import is_in_backward, may_hook_saved_tensors

log = logging.getLogger(__name__)


def streamed_parameters(model: nn.Module, plan: ModelPlan) -> dict[str, list[nn.Parameter]]:
    """By the path of their block. A weight that is tied across blocks belongs to the rest of the model."""
    by_block = defaultdict(list)
    for parameter, names in paths_by_parameter(model).items() if plan.streamed else ():
        is_adapter = plan.mode == "lora" and parameter.requires_grad
        if is_adapter or names[0] in plan.written:
            continue
        block = next((path for path in plan.blocks if is_inside(names[0], path)), REST)
        by_block[block if all(is_inside(name, block) for name in names) else REST].append(parameter)
    return {path: parameters for path, parameters in by_block.items() if path in plan.streamed}


class Block:
    """The streamed weights of one module, and their places in it."""

    def __init__(self, name: str, masters: Sequence[nn.Parameter], homes: Homes) -> None:
        self.name, self.masters = name, masters
        self.nbytes = sum(master.nbytes for master in masters)
        places = [(table, leaf, at) for at, master in enumerate(masters) for table, leaf in homes[master]]
        self.tables, self.leaves, self._indices = zip(*places, strict=True)
        self.stand_ins: Sequence[Tensor] = ()
        self.shown: Sequence[Tensor] | None = None
        """The copies on the device, while the modules hold them."""

    def install(self, weights: Sequence[Tensor]) -> None:
        for_each(setitem, self.tables, self.leaves, map(weights.__getitem__, self._indices))

    def substitutes(self) -> list[tuple[dict[str, Any], str, Any]]:
        """The places in which the loss has put a tensor of its own, as `torch.func.functional_call` does."""
        own = set(map(id, (*self.masters, *self.stand_ins, *(self.shown or ()))))
        places = zip(self.tables, self.leaves, strict=True)
        return [(table, leaf, table[leaf]) for table, leaf in places if id(table[leaf]) not in own]

    def show(self, copies: Sequence[Tensor] | None, otherwise: Sequence[Tensor] = ()) -> None:
        substitutes = self.substitutes()
        self.shown = copies
        self.install(copies or otherwise)
        for table, leaf, tensor in substitutes:
            table[leaf] = tensor


@dataclass(frozen=True)
class _SavedWeight:
    """What autograd keeps in place of a view of a streamed weight."""

    block: Block
    index: int
    geometry: tuple[Any, ...]


class Streamer:
    """The device holds the block that computes, the next one, and what a running model has outside its blocks."""

    def __init__(self, state: StateTracker) -> None:
        self._state, self._device = state, state.world.device
        self.blocks: dict[nn.Module, Block] = {}
        self.bytes_copied = 0
        self._uploads: dict[Block, Upload] = {}
        self._next_forward: dict[nn.Module, Block | None] = {}
        """The block that was called after each block, or first in each model, the last time."""
        self._next_backward: dict[Block, Block | None] = {}
        self._last_called: nn.Module | None = None
        self._last_in_graph: Block | None = None
        self._is_in_pass = False
        self._log_once = functools.cache(log.info)

    def add(self, model: nn.Module, plan: ModelPlan) -> None:
        """Once the model has its weights."""
        homes, in_order = homes_of(model), [model]
        for path, masters in streamed_parameters(model, plan).items():
            module = model.get_submodule(path)
            block = self.blocks[module] = Block(f"{plan.name}.{path}".rstrip("."), masters, homes)
            block.stand_ins = [
                StandIn.of(master, master.dtype, self._device, functools.partial(self._hold, block, at))
                for at, master in enumerate(masters)
            ]
            in_order += [module] * (path != REST)
        self._next_forward |= {module: self.blocks[following] for module, following in pairwise(in_order)}

    # Passes

    def start_pass(self) -> None:
        """The modules get stand-ins, which say that they are on the device, and fetch a weight that is used."""
        self._is_in_pass = True
        for block in self.blocks.values():
            block.install(block.stand_ins)
            self._state.extras.give(block.tables, block.leaves)

    def end_forward(self) -> None:
        for block in self.blocks.values():  # the loss may have given a module a new parameter
            self._state.discovery.note_parameters([(table, leaf) for table, leaf, _ in block.substitutes()])

    def before_backward(self) -> None:
        if self._last_in_graph:
            self._request(self._last_in_graph)

    def end_pass(self) -> None:
        self._is_in_pass, self._last_in_graph = False, None
        self._drop_all_but()
        for block in self.blocks.values():
            block.shown = None
            block.install(block.masters)

    # Calls

    def around_model(self, model: nn.Module, forward: Caller) -> Caller:
        @functools.wraps(forward)
        def call(*args: Any, **kwargs: Any) -> Any:
            rest, first = self.blocks.get(model), self._next_forward.get(model)
            with outside_the_loss():
                copies = self._copy(rest).wait() if rest and not rest.shown else None
                if first:
                    self._drop_all_but(first)
                    self._request(first)
            self._last_called = model
            with self._showing(rest, copies) if rest and copies else nullcontext():
                result = forward(*args, **kwargs)
            self._next_forward[self._last_called] = None
            self._drop_all_but(self._last_in_graph)
            return result

        return call

    def around_block(self, module: nn.Module, forward: Caller) -> Caller:
        """Goes inside activation checkpointing, so that a recomputation fetches the block too."""

        @functools.wraps(forward)
        def call(*args: Any, **kwargs: Any) -> Any:
            block = self.blocks.get(module)
            if not block or block.shown:
                return forward(*args, **kwargs)
            if is_in_backward():
                with self._showing(block, self._fetch(block, self._next_backward.get(block))):
                    return forward(*args, **kwargs)
            if self._last_called is not None:
                self._next_forward[self._last_called] = block
            self._last_called, first_node = module, autograd_graph.next_number()
            copies = self._fetch(block, self._next_forward.get(module))
            with self._showing(block, copies), self._not_saving(block, copies):
                result = forward(*args, **kwargs)
            if autograd_graph.next_number() > first_node:
                self._next_backward[block], self._last_in_graph = self._last_in_graph, block
            return result

        return call

    @contextmanager
    def _showing(self, block: Block, copies: Sequence[Tensor]) -> Iterator[None]:
        with outside_the_loss():
            block.show(copies)
            watch = self._state.watch(block.tables, block.leaves)
        try:
            yield
        finally:
            with outside_the_loss():
                self._state.close(watch)
            block.show(None, block.stand_ins if self._is_in_pass else block.masters)

    def _hold(self, block: Block, index: int) -> Tensor:
        """For a weight that is used outside its block's call. The block stays until the end of the pass."""
        if block.shown:
            return block.shown[index]
        copies = self._copy(block).wait()
        if self._is_in_pass:
            block.show(copies)
            self._state.watch(block.tables, block.leaves)
            self._log_once("%s stays on the device until the end of the pass: it is used outside its call", block.name)
        return copies[index]

    def _not_saving(self, block: Block, copies: Sequence[Tensor]) -> Any:
        """Under activation checkpointing, whose hooks ours would replace, autograd saves nothing anyway."""
        if not (torch.is_grad_enabled() and may_hook_saved_tensors()):
            return nullcontext()
        # Autograd keeps the hooks as long as the graph, so they must not refer to the copies.
        places = {(id(copy.untyped_storage()), copy.dtype): at for at, copy in enumerate(copies)}

        def pack(tensor: Tensor) -> Tensor | _SavedWeight:
            is_plain = type(tensor) is Tensor and tensor.layout == torch.strided
            index = places.get((id(tensor.untyped_storage()), tensor.dtype)) if is_plain else None
            if index is None:
                return tensor.detach()  # an output that kept its own node alive would never be freed
            return _SavedWeight(block, index, (tensor.shape, tensor.stride(), tensor.storage_offset()))

        return saved_tensors_hooks(pack, self._unpack)

    def _unpack(self, saved: Tensor | _SavedWeight) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        copies = saved.block.shown or self._fetch(saved.block, self._next_backward.get(saved.block))
        return copies[saved.index].as_strided(*saved.geometry)

    # Copies

    def _fetch(self, block: Block, following: Block | None) -> Sequence[Tensor]:
        """The block before is dropped only now, so that the next one can take the very same memory."""
        with outside_the_loss():
            self._drop_all_but(block, following)
            self._request(block)
            copies = self._uploads[block].wait()
            if following:
                self._request(following)
        return copies

    def _request(self, block: Block) -> None:
        if block not in self._uploads:
            self._uploads[block] = self._copy(block)

    def _copy(self, block: Block) -> Upload:
        self.bytes_copied += block.nbytes
        return Upload(block.masters, self._device)

    def _drop_all_but(self, *kept: Block | None) -> None:
        for block in self._uploads.keys() - kept:
            self._uploads.pop(block).wait()  # or a kernel could be given memory that the copy still writes to
