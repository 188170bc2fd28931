"""The work of traced operators, and a rough time for it. The time only ranks the layouts of one job."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from trainer.planning.dry_run import tensors_among

aten = torch.ops.aten
# The trace runs the CPU's attention kernel, which torch has no formula for.
_FORMULAS = flop_registry | {
    aten._scaled_dot_product_flash_attention_for_cpu: flop_registry[aten._scaled_dot_product_flash_attention],
    aten._scaled_dot_product_flash_attention_for_cpu_backward: flop_registry[
        aten._scaled_dot_product_flash_attention_backward
    ],
}
_ACCESSES = 3  # an operator typically reads two bytes for each that it writes


@dataclass
class Work:
    flops: float = 0
    """Of matrix products, convolutions and attention, recomputation included."""
    operators: float = 0
    bytes_written: float = 0

    def add(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        self.operators += 1
        if formula := _FORMULAS.get(func.overloadpacket):
            self.flops += formula(*args, **kwargs, out_val=result)
        elif "empty" not in func.__name__:
            self.bytes_written += sum(tensor.nbytes for tensor in tensors_among((result,)))

    def __add__(self, other: "Work") -> "Work":
        return Work(
            self.flops + other.flops, self.operators + other.operators, self.bytes_written + other.bytes_written
        )


@dataclass(frozen=True)
class Speeds:
    """Round figures for a kind of device. Only their ratios matter, and those differ little between cards."""

    flops: float
    memory_bytes: float
    link_bytes: float
    operator_seconds: float
    collective_seconds: float
    is_asynchronous: bool
    """The host queues operators while the device runs earlier ones."""

    def busy(self, work: Work, collectives: int, communicated_bytes: int) -> list[float]:
        """The seconds of each party that works at the same time. The longest is the step's."""
        device = work.flops / self.flops + _ACCESSES * work.bytes_written / self.memory_bytes
        host = work.operators * self.operator_seconds + collectives * self.collective_seconds
        link = communicated_bytes / self.link_bytes
        return [device + link, host + link] if self.is_asynchronous else [device + host + link]


GPU = Speeds(2e14, 1.5e12, 1e11, operator_seconds=1.5e-5, collective_seconds=3e-4, is_asynchronous=True)
CPU = Speeds(5e10, 1e10, 2e9, operator_seconds=1.5e-5, collective_seconds=5e-4, is_asynchronous=False)
