"""Finds stateful modules that call `torch.distributed` themselves, as those written for DDP do."""

import sys
from types import FrameType
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from trainer.errors import RunError
from trainer.sharding.state.tracker import StateTracker
from trainer.sharding.state_rules import BATCH_NORM, LOCAL

_DISTRIBUTED = "torch.distributed.distributed_c10d"
_DISPATCHERS = (_DISTRIBUTED, "torch.distributed.c10d_logger", "torch.overrides")


def _package_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


class OwnCollectives(TorchFunctionMode):
    """Around a forward pass."""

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
