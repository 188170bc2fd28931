"""Moves tensors to the device and back, and seeds it. XLA's lazy tensors have a subclass."""

from collections.abc import Sequence

import torch

from trainer.distributed.world import World
from trainer.seeding import derive_seed


class Runtime:
    def __init__(self, world: World) -> None:
        self.world = world
        self.shared_seed = 0
        """The step's, and the same on all ranks."""

    def to_device(self, rows: torch.Tensor) -> torch.Tensor:
        """Moves this rank's rows of a batch to where the models compute."""
        return rows.to(self.world.device, non_blocking=True)

    def to_host(self, batch: torch.Tensor) -> torch.Tensor:
        return batch.cpu()

    def read(self, scalars: Sequence[torch.Tensor]) -> list[float]:
        """Waits for the device."""
        return torch.stack(list(scalars)).tolist()

    def start_read(self, scalars: Sequence[torch.Tensor]) -> torch.Tensor:
        """A tensor on the host, which holds the values once the device has got this far."""
        return torch.stack(list(scalars)).to("cpu", non_blocking=True)

    def seed(self, seed: int) -> None:
        self.shared_seed = seed
        # `torch.manual_seed` formats a stack trace for each kind of accelerator that has not been started.
        torch.default_generator.manual_seed(own := derive_seed(seed, self.world.dims.data_rank))
        if self.world.device.type != "cpu":
            torch.get_device_module(self.world.device).manual_seed(own)

    def flush(self) -> None:
        """Starts the work that a lazy device has queued."""

    def metrics(self) -> dict[str, float]:
        return {}
