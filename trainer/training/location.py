"""Opens the place where a run keeps its checkpoints: its own folder, or `checkpoint.dir`."""

import contextlib
import uuid
from collections.abc import Iterator

from trainer.checkpoint.dcp_storage import reported
from trainer.checkpoint.lease import LEASES, Lease
from trainer.checkpoint.store import CheckpointStore
from trainer.config.schema import Config
from trainer.distributed.world import World
from trainer.errors import InputError, some_of
from trainer.reporting.run_folder import RunFolder
from trainer.storage.folders import DiskFolder, Folder, folder_at
from trainer.storage.object_stores import probe

_KEY = "checkpoint.dir"


@contextlib.contextmanager
def open_store(config: Config, folder: RunFolder, world: World) -> Iterator[CheckpointStore]:
    """Rank 0 holds the lease. A job that fails leaves it to run out, since the store may be what has failed."""
    if not config.checkpoint.dir:
        yield CheckpointStore(folder.checkpoints)
        return
    location = folder_at(config.checkpoint.dir)
    if isinstance(location, DiskFolder):
        location = DiskFolder(location.path.absolute())
    config.checkpoint.dir = str(location)  # as the run folder records it, for commands that start elsewhere
    store = CheckpointStore(location)

    def take_lease() -> None:
        store.lease = Lease(location)

    with reported(f"{_KEY}: cannot use {location}", kind=InputError):
        _check_shared(location, world)
        world.from_main(take_lease)
    try:
        yield store
    except InputError:
        _release(store)
        raise
    _release(store)


def _release(store: CheckpointStore) -> None:
    if store.lease:
        store.lease.release()


def _check_shared(location: Folder, world: World) -> None:
    """Each node may have credentials and an endpoint of its own."""
    if isinstance(location, DiskFolder):
        world.check_shared(location.path, _KEY)
        return
    world.from_node_main(lambda: probe(_KEY, str(location), write=True))
    if world.size == 1:
        return
    marks, name = location / LEASES, world.from_main(lambda: f"seen-{uuid.uuid4().hex}")
    world.from_main(lambda: marks.overwrite(name, b""))
    with world.watchdog.patient():
        blind = [rank for rank, sees in enumerate(world.gather(name in marks.list().sizes)) if not sees]
    world.from_main(lambda: marks.delete([name]))
    if blind:
        raise InputError(f"{_KEY}: {location} is another store for rank {some_of(blind)} than for rank 0.")
