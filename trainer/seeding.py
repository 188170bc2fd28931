"""Random numbers that depend on what they are for, never on which rank or process asks."""

import hashlib
import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_SEEDS_AT_ONCE = 1 << 16


def derive_seed(*parts: int | str) -> int:
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def derive_seeds(name: str, count: int) -> np.ndarray:
    """`derive_seed(name, index)` for each index below `count`, several times sooner."""
    pattern, seeds = f"{name}/%d".encode(), np.empty(count, np.uint64)
    for start in range(0, count, _SEEDS_AT_ONCE):
        indices = range(start, min(start + _SEEDS_AT_ONCE, count))
        digests = b"".join([hashlib.blake2b(pattern % index, digest_size=8).digest() for index in indices])
        seeds[start : indices.stop] = np.frombuffer(digests, "<u8") >> 1
    return seeds


def scrambled(count: int) -> np.ndarray:
    """A different number, that looks random, for each index below `count`: SplitMix64's first outputs."""
    values = np.arange(1, count + 1, dtype=np.uint64)
    for factor, shift in ((0x9E3779B97F4A7C15, 30), (0xBF58476D1CE4E5B9, 27), (0x94D049BB133111EB, 31)):
        values *= np.uint64(factor)
        values ^= values >> np.uint64(shift)
    return values


def shared_generators() -> list[Any]:
    """torch's, Python's and NumPy's global ones."""
    return [torch.default_generator, random, np.random]


def generator_states(generators: Sequence[Any]) -> list[Any]:
    def state_of(generator: Any) -> Any:
        if isinstance(generator, np.random.Generator):
            return generator.bit_generator.state
        return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()

    return [state_of(generator) for generator in generators]


def set_generator_states(generators: Sequence[Any], states: Sequence[Any]) -> None:
    for generator, state in zip(generators, states, strict=False):  # a GPU's may be among only one of them
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        elif hasattr(generator, "setstate"):
            generator.setstate(state)
        else:
            generator.set_state(state)


@contextmanager
def seeded_generators(seed: int) -> Iterator[Callable[[], None]]:
    """For users' code that draws from the global ones. Yields a function that seeds them again."""

    def start() -> None:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)

    states = generator_states(shared_generators())
    try:
        start()
        yield start
    finally:
        set_generator_states(shared_generators(), states)


def host_generators() -> list[bytes]:
    """The states of torch's, Python's and NumPy's global generators."""
    states = torch.get_rng_state().numpy(force=True), random.getstate(), np.random.get_state()
    return [pickle.dumps(state) for state in states]


def global_generators(device: torch.device) -> list[bytes]:
    on_gpu = [torch.cuda.get_rng_state(device).numpy().tobytes()] if device.type == "cuda" else []
    return [*host_generators(), *on_gpu]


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


@contextmanager
def same_draws_on_all_ranks(seed: int, device: torch.device) -> Iterator[None]:
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cuda"):
        torch.default_generator.manual_seed(seed)
        if accelerators:
            torch.get_device_module(device).manual_seed(seed)
        yield
