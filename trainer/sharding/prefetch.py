"""Starts a unit's gather while earlier units compute, also where one model ends and the next begins."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any


class Prefetcher:
    """Only the task knows the order of the calls, so each kind of pass follows the order of its last run."""

    def __init__(self, units: Sequence[Any], depth: int) -> None:
        self._units, self._depth = units, depth
        self._orders: dict[Hashable, list[Any]] = {}

    @contextmanager
    def during(self, kind: Hashable) -> Iterator[None]:
        """A backward pass must follow: it drops gathers that no unit came for, which would otherwise go stale."""
        expected, called = self._orders.get(kind, []), []

        def aim(unit: Any, inputs: Any) -> None:
            called.append(unit)
            unit.set_modules_to_forward_prefetch(expected[len(called) : len(called) + self._depth])

        hooks = [unit.register_forward_pre_hook(aim, prepend=True) for unit in self._units]  # before FSDP's own
        try:
            yield
        finally:
            for unit, hook in zip(self._units, hooks, strict=True):
                hook.remove()
                unit.set_modules_to_forward_prefetch([])
        self._orders[kind] = called
