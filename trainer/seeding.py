"""Random numbers that depend on what they are for, never on which rank or process asks."""

import hashlib
import random
from collections.abc import Sequence

import torch


def derive_seed(*parts: int | str) -> int:
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


class Draws:
    """The random numbers of one sample. Each name is its own stream, so a new draw never shifts another."""

    def __init__(self, *identity: int | str) -> None:
        self._identity = identity

    def branch(self, name: str) -> "Draws":
        """Independent streams of the same names, such as for a second timestep."""
        return Draws(*self._identity, name)

    def random(self, name: str) -> random.Random:
        return random.Random(derive_seed(*self._identity, name))

    def below(self, name: str, limit: int) -> int:
        return int(self.random(name).random() * limit)

    def normal(self, name: str, shape: Sequence[int]) -> torch.Tensor:
        generator = torch.Generator().manual_seed(derive_seed(*self._identity, name))
        return torch.randn(tuple(shape), generator=generator)
