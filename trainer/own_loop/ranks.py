"""Joins the ranks of a user's script, and keeps them at the same place in it."""

import atexit
import functools
import sys
from collections.abc import Callable
from typing import NoReturn

import torch.distributed as dist

from trainer.distributed.rendezvous import Rendezvous, join_rendezvous
from trainer.distributed.watchdog import Failures, Watchdog
from trainer.distributed.world import World
from trainer.errors import InputError, RunError
from trainer.own_loop.options import in_own_words
from trainer.seeding import derive_seed
from trainer.torch_internals import default_store

_worlds: dict[object, World] = {}
"""By default process group. A script may shard more than once."""


def join(backend: str, stall_seconds: float, *, shared_memory: bool, saves_in_background: bool) -> World:
    if dist.group.WORLD not in _worlds:
        if saves_in_background and dist.is_initialized():
            raise InputError(
                "asynchronous_checkpoints needs a process group that outlasts the script. Remove its calls of "
                "init_process_group and destroy_process_group."
            )
        rendezvous, watchdog = _rendezvous(stall_seconds), Watchdog()
        world = World(backend, rendezvous, watchdog, shared_memory=shared_memory)
        _worlds[dist.group.WORLD] = world
        if world.size > 1:
            watchdog.start(rendezvous, stall_seconds, functools.partial(_end_job, world), may_idle=True)
            atexit.register(_leave, world, dist.group.WORLD)
    world = _worlds[dist.group.WORLD]
    if world.backend != backend:
        raise InputError(f"This process has already sharded models on {world.backend}, and cannot also use {backend}.")
    return world


def _rendezvous(stall_seconds: float) -> Rendezvous:
    if dist.is_initialized():
        store = dist.PrefixStore("trainer", default_store())
        return Rendezvous(store, dist.get_rank(), dist.get_world_size())
    return join_rendezvous(stall_seconds)


def agree(world: World, action: str) -> None:
    """Precedes whatever needs all ranks, so that one which does something else gives a message and not a hang.

    It waits for the other hosts, and for no device.
    """
    if world.size > 1:
        start_agreeing(world, action)()


def start_agreeing(world: World, action: str, *, flag: bool = False, usage: int = 0) -> Callable[[], bool]:
    """Returns a function that waits for the others, and tells whether any has set `flag`. `usage` is the engine's."""
    code = derive_seed(action) % 2**50
    result = world.start_largest([code, -code, flag, usage, -usage])
    return functools.cache(lambda: _check_agreement(world, action, result()))


def _check_agreement(world: World, action: str, largest: list[float]) -> bool:
    highest, negated_lowest, any_flag, *of_usage = largest
    if highest != -negated_lowest:
        actions = world.gather(action)
        other = next(rank for rank, own in enumerate(actions) if own != actions[0])
        raise RunError(
            f"Rank 0 {actions[0]}, while rank {other} {actions[other]}. Every rank must call the same models, loaders "
            "and methods of `sharded` in the same order: keep them out of `if sharded.is_main`, and out of branches "
            "on a rank's own rows or random numbers."
        )
    if sum(of_usage):
        raise RunError(
            "The ranks gave gradients to different parameters. For a model that uses other modules for other rows, "
            "give trainer.shard find_unused_parameters=True."
        )
    return bool(any_flag)


def _end_job(world: World, error: BaseException) -> NoReturn:
    Failures(world.rank).end_job(in_own_words(error))


def _leave(world: World, group: object) -> None:
    """After an error, the other ranks may be inside a collective. Their launcher ends them."""
    if dist.group.WORLD is not group or hasattr(sys, "last_value"):
        world.watchdog.stop()
        return
    try:
        with world.watchdog.patient():
            agree(world, "has reached the end of the script")
        world.close()
    except (RunError, RuntimeError) as error:
        _end_job(world, error)
