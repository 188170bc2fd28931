"""Opens the place where a run keeps its checkpoints: its own folder, or `checkpoint.dir`."""

import contextlib
from collections.abc import Iterator

from trainer.checkpoint.dcp_storage import reported
from trainer.checkpoint.lease import Lease
from trainer.checkpoint.store import CheckpointStore
from trainer.config.schema import Config
from trainer.distributed.world import World
from trainer.errors import InputError
from trainer.reporting.run_folder import RunFolder
from trainer.storage.folders import DiskFolder, folder_at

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
        world.check_shared(location, _KEY)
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
