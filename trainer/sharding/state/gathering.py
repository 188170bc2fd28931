"""`models.<name>.state.gather`: a module that is called on the rows of all ranks changes as it would in one process."""

import copy
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from trainer.distributed.collectives import sum_over_ranks
from trainer.distributed.world import World
from trainer.errors import RunError
from trainer.seeding import derive_seed, global_generators, same_draws_on_all_ranks
from trainer.sharding.entry import Caller, tensors_in
from trainer.sharding.whole_batch import placed_among
from trainer.torch_internals import is_in_backward, tree_flatten, tree_map, tree_unflatten


@dataclass(frozen=True)
class Rows:
    """Of one pass on this rank. The real ones come first."""

    real: int
    computed: int


class Gatherer:
    def __init__(self, world: World, ranks: int) -> None:
        self._world, self._ranks, self.is_inside = world, ranks, False
        self.replicate: Callable[[Tensor], Tensor] = lambda rows: rows
        """For an engine whose tensors span devices."""
        self.rows: Rows | None = None
        """None outside training, where state is put back afterwards."""

    def attach(self, module: nn.Module, name: str) -> None:
        """To every method of its own, since a flow has an `inverse` and a normaliser an `update`."""
        own_classes = [kind for kind in type(module).__mro__ if kind not in nn.Module.__mro__]
        methods = {key for kind in own_classes for key, value in vars(kind).items() if inspect.isfunction(value)}
        for key in methods:
            if key == "forward" or not (key.startswith("__") or hasattr(nn.Module, key)):
                setattr(module, key, self._gathering(getattr(module, key), name))

    def _gathering(self, method: Caller, name: str) -> Caller:
        was_inside = False

        @torch.compiler.disable
        @functools.wraps(method, updated=())  # with the marks of a disabled method, `disable` would unwrap this
        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal was_inside
            leaves, layout = tree_flatten((args, kwargs))
            lengths = {at: len(leaf) for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.ndim}
            if not is_in_backward():  # else it is recomputed, maybe without the call around it
                was_inside = self.is_inside
            rows = self.rows
            is_whole = self.is_inside or was_inside or (self._ranks == 1 and rows and rows.real == rows.computed)
            if is_whole or not (rows and lengths):
                return method(*args, **kwargs)

            def on(inputs: list[Any]) -> Any:
                own_args, own_kwargs = tree_unflatten(inputs, layout)
                return method(*own_args, **own_kwargs)

            length = next(iter(lengths.values()))
            if length % rows.computed or (length != rows.computed and 0 < rows.real < rows.computed):
                raise RunError(
                    f"{name} is called on the batch's real rows, so its first tensor needs one for each of the "
                    f"{rows.computed} samples here, and has {length}. Name a module around it in state.gather."
                )
            self.is_inside = True
            try:
                by_rows = [at for at in lengths if lengths[at] == length]
                return self._on_all_rows(on, leaves, by_rows, length * rows.real // rows.computed, name)
            finally:
                self.is_inside = False

        return call

    def _on_all_rows(
        self, call: Callable[[list[Any]], Any], leaves: list[Any], by_rows: list[int], real: int, name: str
    ) -> Any:
        length, inputs = len(leaves[by_rows[0]]), list(leaves)
        if self._ranks == 1:
            for at in by_rows:
                inputs[at] = self.replicate(leaves[at][:real])
            return _own_rows(call(inputs), range(real), real, length)
        # From the state of torch's generator, which a recomputation restores.
        seed = derive_seed(torch.get_rng_state().numpy().tobytes().hex())
        report = real, {at: leaves[at].shape[1:] for at in by_rows}, seed
        counts, shapes, seeds = zip(*self._world.gather_rows(report), strict=True)
        first, total = sum(counts[: self._world.dims.data_rank]), sum(counts)
        for at in (at for at in by_rows if all(at in own for own in shapes)):
            if len({own[at] for own in shapes}) > 1:
                raise RunError(
                    f"{name} is called on the rows of all ranks, whose shapes differ: "
                    f"{[list(own[at]) for own in shapes]}. Pad them to one shape in the task's collate."
                )
            placed = placed_among(leaves[at][:real], first, total)
            inputs[at] = sum_over_ranks(placed, self._world.dims.data_group).to(leaves[at].dtype)
        with same_draws_on_all_ranks(seeds[0], self._world.device):
            generators = global_generators(self._world.device)
            outputs = call(inputs)
            has_drawn = global_generators(self._world.device) != generators
        if has_drawn:
            torch.rand(())  # so that the next call draws others
        return _own_rows(outputs, range(first, first + real), total, length)


def _own_rows(outputs: Any, own: range, total: int, length: int) -> Any:
    """Padding gets the first row's. An output without rows, such as a mean loss, is the same on all ranks."""

    def select(output: Tensor) -> Tensor:
        if output.shape[:1] != (total,):
            return output
        padding = output[:1].expand(length - len(own), *output.shape[1:])
        return torch.cat([output[own.start : own.stop], padding])

    def of_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return select(leaf)
        if isinstance(leaf, type) or not tensors_in(leaf):  # a dataclass or a distribution holds some
            return leaf
        result = copy.copy(leaf)
        vars(result).update(tree_map(of_leaf, vars(leaf)))
        if isinstance(leaf, Distribution) and leaf.batch_shape[:1] == (total,):
            result._batch_shape = torch.Size([length, *leaf.batch_shape[1:]])
        return result

    return tree_map(of_leaf, outputs)
