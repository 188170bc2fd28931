"""Starts a unit's gather while earlier units compute, also where one model ends and the next begins."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any


class Prefetcher:
    """Only the task knows the order of the models, so each kind of pass follows the order of its last run."""

    def __init__(self, units: Sequence[Any], depth: int) -> None:
        self._units, self._depth = units, depth
        self._orders: dict[Hashable, list[Any]] = {}

    @contextmanager
    def during(self, kind: Hashable) -> Iterator[None]:
        """A backward pass must follow: it drops gathers that no unit came for, which would otherwise go stale."""
        order = self._orders.get(kind, [])
        seen: dict[Any, None] = {}
        for at, unit in enumerate(order, 1):
            unit.set_modules_to_forward_prefetch(order[at : at + self._depth])
        hooks = [unit.register_forward_pre_hook(lambda unit, _: seen.setdefault(unit, None)) for unit in self._units]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
            for unit in order:
                unit.set_modules_to_forward_prefetch([])
        self._orders[kind] = list(seen)
