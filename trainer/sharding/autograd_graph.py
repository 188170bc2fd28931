"""What autograd will run. It numbers its nodes as they are made, and runs them from the highest number down."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from trainer.patching import replaced

Root = torch.Tensor | GradientEdge


class _Token:
    pass


def next_number() -> int:
    return torch._C._autograd._get_sequence_nr()


def number_of(node: Node) -> int:
    return node._sequence_nr()


def liveness(node: Any) -> weakref.ref:
    """Dead once the node is freed. A reference to the node itself would keep its activations."""
    return weakref.ref(node.metadata.setdefault("trainer", _Token()))


def _edge(root: Root) -> GradientEdge:
    return root if isinstance(root, GradientEdge) else get_gradient_edge(root)


def nodes_from(roots: Iterable[Root]) -> set[Node]:
    seen: set[Node] = set()
    waiting: list[Any] = [_edge(root).node for root in roots if getattr(root, "requires_grad", True)]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return seen


def numbers_run(outputs: Iterable[Root], inputs: Sequence[Root] = ()) -> list[int]:
    """Ascending. With `inputs`, autograd stops at the earliest node that uses one of them."""
    nodes = nodes_from(outputs)
    wanted = {tuple(_edge(each)[:2]) for each in inputs if getattr(each, "requires_grad", True)}
    users = (number_of(node) for node in nodes if not wanted.isdisjoint(node.next_functions)) if wanted else ()
    first = min(users, default=0)
    return sorted(number for number in map(number_of, nodes) if number >= first)


def at_end_of_backward(loss: torch.Tensor, callback: Callable[[], Any]) -> None:
    """Before any callback that a node of the pass queues, such as FSDP's."""
    loss.register_hook(lambda gradient: torch.autograd.Variable._execution_engine.queue_callback(callback))


@contextmanager
def around_backward_passes(around: Callable[[Sequence[Root], Sequence[Root]], Any]) -> Iterator[None]:
    """Inside, `torch.autograd.grad` and `backward` run in the context `around(outputs, inputs)`."""
    run = torch.autograd._engine_run_backward

    def wrapped(
        outputs: Any, gradients: Any, retain: bool, create: bool, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        # A device's own thread would number the nodes of a second-order graph by another counter.
        with around(outputs, inputs), torch.autograd.set_multithreading_enabled(False):
            return run(outputs, gradients, retain, create, inputs, *args, **kwargs)

    with replaced(torch.autograd, "_engine_run_backward", wrapped):
        yield
