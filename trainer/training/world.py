"""Joins the other ranks, on the devices that the config asks for."""

from trainer.config.checks import check_for_xla
from trainer.config.schema import Config
from trainer.distributed import xla
from trainer.distributed.cuda_kernels import choose_kernels
from trainer.distributed.devices import resolve_backend
from trainer.distributed.rendezvous import Rendezvous
from trainer.distributed.watchdog import Watchdog
from trainer.distributed.world import World
from trainer.errors import InputError


def open_world(config: Config, rendezvous: Rendezvous, watchdog: Watchdog) -> World:
    backend, local_ranks, local_devices = resolve_backend(config.backend), rendezvous.local_size, 1
    if backend == "xla":
        check_for_xla(config)
        local_devices = xla.start(config.backend, config.devices, rendezvous.size, local_ranks, config.data.cache_root)
    elif config.devices not in (None, local_ranks):
        raise InputError(f"devices={config.devices}, but torchrun started {local_ranks} rank(s) on this node.")
    if backend == "cuda":
        choose_kernels(config.backend)
    return World(backend, rendezvous, watchdog, local_devices=local_devices, shared_memory=config.backend.shared_memory)
