"""The device mesh of each sharding strategy, and which rows of a tensor a rank holds on it."""

import math

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from trainer.distributed.shared_memory import Exchange, open_exchange
from trainer.distributed.world import PATIENCE, World, without_gloo_greetings

# Public from torch 2.14 on, which deprecates the private name.
_set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout


class Meshes:
    """Makes each mesh once: every one costs process groups, which all ranks must create in the same order."""

    def __init__(self, world: World) -> None:
        self._world, self._made = world, world.meshes

    def with_shards(self, shards: int) -> DeviceMesh:
        if shards not in self._made:
            copies = self._world.size // shards
            shape, names = ((shards,), ("shard",)) if copies == 1 else ((copies, shards), ("replicate", "shard"))
            with without_gloo_greetings():
                self._made[shards] = init_device_mesh(self._world.device.type, shape, mesh_dim_names=names)
            for group in self._made[shards].get_all_groups() if self._world.backend != "fake" else ():
                _set_timeout(PATIENCE, group)
                self._world.watchdog.follow(group)
        return self._made[shards]

    def exchange(self, shards: int) -> Exchange | None:
        """Between the CPU ranks that share a model, or with one shard its copies, if they are on one machine."""
        world, members = self._world, shards if shards > 1 else self._world.size
        if not world.shares_memory or members == 1:
            return None
        if shards not in world.exchanges:
            group = self.with_shards(shards).get_group("shard" if shards > 1 else "replicate")
            on_one_node = all(world.gather(world.local_size % members == 0))
            world.exchanges[shards] = exchange = open_exchange(group) if on_one_node else None
            if exchange:
                world.watchdog.follow(exchange)
        return world.exchanges[shards]


def own_rows(rows: int, mesh: DeviceMesh) -> slice:
    """Follows `torch.chunk`, as DTensor does: the last ranks may hold fewer rows, or none."""
    size = math.ceil(rows / mesh.size(mesh.ndim - 1))
    start = min(mesh.get_local_rank("shard") * size, rows)
    return slice(start, min(start + size, rows))
