"""State through the micro-batches of one phase.

Undeclared state changes with each micro-batch in turn, as under accumulation in plain PyTorch. Where a rule gives the
result for the whole batch, each pass starts from the same values instead.
"""

import math
import sys
from collections.abc import Collection, Sequence
from types import FrameType
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainer.errors import RunError
from trainer.sharding import state_rules
from trainer.sharding.modules import tensors_of
from trainer.sharding.state.agreement import Number, Reduction, Values, differs, have_one_form
from trainer.sharding.state.gathering import Rows
from trainer.sharding.state.tracker import StateTracker
from trainer.sharding.state_rules import BATCH_NORM, GATHER, LOCAL, REDUCTIONS, SAME, UNDECLARED
from trainer.torch_internals import tree_leaves, tree_map

_DISTRIBUTED = "torch.distributed.distributed_c10d"
_DISPATCHERS = (_DISTRIBUTED, "torch.distributed.c10d_logger", "torch.overrides")


class PhaseState:
    def __init__(self, tracker: StateTracker, of_whole_batch: Collection[str] = ()) -> None:
        """`of_whole_batch` is undeclared state that is computed from the whole batch, and so changes once."""
        self._tracker, self._device = tracker, tracker.world.device
        self._start = tracker.open()
        self._rules = dict(tracker.rules)
        self._reductions = {
            name: Reduction(rule, self._start[name]) for name, rule in self._rules.items() if rule in REDUCTIONS
        }
        self._of_first_pass: Values = {}
        self._differences: dict[str, Tensor] = {}
        self.change_once(of_whole_batch)

    def named(self, *rules: str) -> list[str]:
        return [name for name, rule in self._rules.items() if rule in rules]

    def carried(self, *rules: str) -> list[str]:
        """Those of `named` that one pass leaves for the next to read. All ranks must ask together."""
        names = self.named(*rules)
        unread = self._tracker.agreement.unread() if names else ()
        return [name for name in names if name not in unread]

    def change_once(self, names: Collection[str]) -> None:
        self._rules |= {name: SAME for name in names if name in self._rules}

    def changed(self, names: Collection[str], since: Values | None = None) -> list[str]:
        """On any rank. It waits for the device."""
        before, slots = self._start if since is None else since, self._tracker.slots
        own = [name for name in names if differs(slots[name].get(), before[name], None, self._device)]
        on_any_rank = {name for part in self._tracker.world.gather(own) for name in part}
        return [name for name in names if name in on_any_rank]

    def restore(self) -> None:
        """Before the passes are run again from the first."""
        self._tracker.restore(self._start)

    def begin_pass(self, rows: Rows, *, is_first: bool) -> None:
        self._rows = rows
        self._tracker.set_rows(rows)
        if not is_first:
            self._tracker.put({name: self._start[name] for name in self.named(SAME, *REDUCTIONS)})

    def end_pass(self, share_of_rows: float, *, is_only: bool) -> None:
        """After the backward pass."""
        tracker = self._tracker
        is_padded = tracker.world.backend == "xla" and self._rows.real < self._rows.computed
        if is_padded and (counting := self.changed(self.carried(UNDECLARED, "sum", "mean"))):
            raise state_rules.meets_padding(counting)
        for name, reduction in self._reductions.items():
            value = tracker.slots[name].get()
            if not isinstance(value, Number | None):
                raise RunError(f"{state_rules.shown([name])} is no tensor or number, so it has no {self._rules[name]}.")
            if value is not None:
                reduction.add(value, share_of_rows)
        for name, value in tracker.values([] if is_only else self.named(SAME)).items():
            first = self._of_first_pass.setdefault(name, value)
            if first is not value:
                self._note(name, differs(value, first, self._start[name], self._device))

    def _note(self, name: str, is_different: Tensor) -> None:
        self._differences[name] = self._differences.get(name, False) | is_different

    def combine(self) -> dict[str, Tensor]:
        """After the last pass. Returns, on the device, whether each value that should agree does not."""
        tracker = self._tracker
        tracker.set_rows(None)
        if self._reductions and tracker.ranks > 1:
            tracker.agreement.check_shapes(self._reductions)
        has_value = {name: each for name, each in self._reductions.items() if tracker.slots[name].get() is not None}
        tracker.put({name: reduction.result(tracker.world.dims) for name, reduction in has_value.items()})
        shared = self.carried(UNDECLARED, GATHER, SAME)
        for name, is_different in tracker.agreement.reach(shared, self._start).items():
            self._note(name, is_different)
        if not self._differences:
            return {}
        flags = torch.stack(list(self._differences.values())).float()
        if tracker.ranks > 1:
            dist.all_reduce(flags, dist.ReduceOp.MAX)
        return dict(zip(self._differences, flags, strict=True))

    def refuse_counts_of_rows(self, rows: int, whole_batch_rows: int | None, judged: set[str]) -> None:
        """`self.seen += len(x)` agrees on all ranks, and is wrong on all.

        Each name is judged once, and added to `judged`: a tensor at once, since that waits for the device, and a
        Python number when it first changes. `whole_batch_rows` is given if the loss has seen all rows.
        """
        slots, agreement = self._tracker.slots, self._tracker.agreement
        if not (unjudged := [name for name in self.named(UNDECLARED) if name not in judged]):
            return
        reshaped = [name for name in agreement.unsaved() if _shapes(slots[name].get()) != _shapes(self._start[name])]
        carried, caches = self.carried(UNDECLARED), agreement.caches(reshaped)
        suspects, own_judged = [], []
        for name in (name for name in unjudged if name not in caches):
            now, before = _number(slots[name].get()), _number(self._start[name])
            change = 0 if now is None or before is None else now - before
            if change or not isinstance(slots[name].get(), int | float):
                own_judged.append(name)
            is_of_whole_batch = whole_batch_rows and change % whole_batch_rows == 0
            if name in carried and change and change % rows == 0 and not is_of_whole_batch:
                suspects.append(name)
        of_ranks, all_judged = zip(*self._tracker.world.gather((suspects, own_judged)), strict=True)
        judged.update(*all_judged)
        if names := [name for name in suspects if all(name in own for own in of_ranks)]:
            raise state_rules.may_count_rows(names)

    def running(self) -> list[str]:
        """What has changed from one micro-batch to the next. BatchNorm has a note of its own."""
        return self.changed(self.carried(UNDECLARED, GATHER))

    @torch.no_grad()
    def commit(self, skipped: Tensor) -> None:
        """If the update is skipped, first puts back the values that are not finite, as in a running mean."""
        live: list[Tensor] = []
        before: list[Tensor] = []
        for name, start in self._start.items():
            slot = self._tracker.slots[name]
            now = slot.get()
            if self._rules[name] == BATCH_NORM and now.is_floating_point():
                live.append(now)
                before.append(start)
            elif any(map(_may_need_repair, tree_leaves(now))) and have_one_form(now, start):
                slot.set(tree_map(lambda own, old: _repaired(own, old, skipped), now, start))
        if live:  # a model has hundreds of them
            repaired = _repaired(_flat(live), _flat(before), skipped).split([tensor.numel() for tensor in live])
            torch._foreach_copy_(live, [part.view_as(tensor) for part, tensor in zip(repaired, live, strict=True)])
        self._tracker.commit()


def _may_need_repair(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point()
    return isinstance(value, float) and not math.isfinite(value)


def _shapes(value: Any) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors_of(value)]


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(map(torch.flatten, tensors)))


def _repaired(now: Any, before: Any, skipped: Tensor) -> Any:
    if not _may_need_repair(now):
        return now
    if isinstance(now, Tensor):
        return torch.where(skipped.to(now.device) & ~now.isfinite(), before, now)
    return before if skipped else now


def _number(value: Any) -> float | None:
    if isinstance(value, Tensor | np.ndarray | np.generic) and math.prod(value.shape) == 1:
        value = value.item()
    return value if type(value) in (int, float) else None


def _package_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


class OwnCollectives(TorchFunctionMode):
    """Around a forward pass. Finds the modules with state that call torch.distributed themselves."""

    def __init__(self, state: StateTracker) -> None:
        super().__init__()
        self._state = state
        names = [name for name, rule in state.rules.items() if rule not in (BATCH_NORM, LOCAL)]
        self.stateful = {module: name.rpartition(".")[0] for name in names if (module := state.module_of(name))}
        self._callers: dict[str, bool] = {}
        """By path, whether the module was called on the rows of all ranks."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == _DISTRIBUTED:
            self._note_caller(sys._getframe(1))
        return func(*args, **(kwargs or {}))

    def _note_caller(self, frame: FrameType | None) -> None:
        """FSDP's collectives and ours also run inside a module's call, and are passed over."""
        while frame and (
            frame.f_globals.get("__name__") in _DISPATCHERS or frame.f_code.co_name == "__torch_function__"
        ):
            frame = frame.f_back
        if frame and _package_of(frame) in ("torch", "trainer"):
            return
        while frame and not isinstance(frame.f_locals.get("self"), nn.Module):
            frame = frame.f_back
        caller = frame.f_locals["self"] if frame and _package_of(frame) != "trainer" else nn.Module()
        if paths := [self.stateful[module] for module in caller.modules() if module in self.stateful]:
            self._callers[paths[0]] = self._state.gatherer.is_inside

    def refuse_wrong_counts(self, *, has_padding: bool) -> None:
        """`has_padding` if the run has a micro-step with fewer rows than ranks."""
        for path, is_gathered in self._callers.items():
            key = f"models.{path.partition('.')[0]}.state.gather"
            if is_gathered:
                raise RunError(
                    f"{path} calls torch.distributed itself, so under {key} it would count each row once for every "
                    "rank. Turn its own synchronisation off, or name only other modules there."
                )
            if has_padding:
                raise RunError(
                    f"{path} calls torch.distributed itself, and this run has a short batch that leaves a rank "
                    "without a sample. It would count the row that this rank repeats. Turn its own synchronisation "
                    f"off and set '{key}=[*]', or choose a train.batch_size that leaves a row for each rank."
                )
