"""What is learned from each shard is kept, so that a killed start goes on, and new shards cost only themselves."""

from collections.abc import Callable, Sequence

import pyarrow as pa

from trainer.data import storage
from trainer.data.settings import DataConfig
from trainer.data.shards import Shard
from trainer.data.subprocesses import SharedCount, spread_over_cores
from trainer.errors import RunError
from trainer.storage.files import digest

Scan = tuple[pa.Table, storage.Notes]
_LEAST_DOWNLOADS = 8
_MOST_MAPPED = 10_000
_BYTES_FOR_ONE_CORE = 32 << 20
progress = SharedCount()


def scan_all(shards: Sequence[Shard], scan: Callable[[Shard], Scan], options: object, config: DataConfig) -> list[Scan]:
    """`options` are all that `scan` depends on, besides the shard."""
    folder = storage.cache_folder(config, "index/shards")
    files = {shard: folder / f"{digest(f'{storage.VERSION} {shard.name} {options}')}.arrow" for shard in shards}

    def kept(shard: Shard) -> Scan | None:
        found = storage.load(files[shard], mapped=len(files) <= _MOST_MAPPED)
        return found if found and found[1]["stamp"] == shard.stamp() else None

    def keep(shard: Shard) -> None:
        stamp = shard.stamp()
        table, notes = scan(shard)
        storage.save(files[shard], table, notes | {"stamp": stamp})
        progress.add()

    missing = [shard for shard in files if not kept(shard)]
    progress.start(len(missing))
    if sum(shard.size for shard in missing) > _BYTES_FOR_ONE_CORE or any(shard.is_remote for shard in missing):
        spread_over_cores(keep, missing, _LEAST_DOWNLOADS if shards[0].is_remote else 1)
    else:
        list(map(keep, missing))
    if len(scans := list(filter(None, map(kept, shards)))) < len(shards):
        raise RunError(f"A shard such as {shards[0]} changed while it was being indexed. Run again.")
    return scans
