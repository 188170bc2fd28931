"""`checkpoint.dir`: a place apart from the run folder, from which a machine that lacks that folder can go on."""

import contextlib
import json
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass

from trainer.checkpoint.dcp_storage import reported
from trainer.checkpoint.store import CheckpointStore, Lease
from trainer.config.schema import Config
from trainer.data.dataset import spread
from trainer.distributed.world import World
from trainer.errors import InputError
from trainer.reporting.run_folder import RunFolder
from trainer.storage.files import RECORD, digest
from trainer.storage.folders import DiskFolder, Folder, folder_at

HISTORY_FILE = "history.json"
BLOCK_BYTES = 1 << 20
_RESTORED_GRIDS = 8
_FETCHED_AT_ONCE = 16
_GRID = re.compile(r"step-(\d{8,})\.(png|mp4)")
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
    with reported(f"{_KEY}: cannot use {location}", kind=InputError):
        world.check_shared(location, _KEY)
        with world.watchdog.patient():
            lease = Lease(location) if world.is_main else None
            world.barrier()
    release = lease.release if lease else lambda: None
    try:
        yield CheckpointStore(location, lease)
    except InputError:
        release()
        raise
    release()


@dataclass
class _Saved:
    blocks: list[tuple[str, int]]
    """The digest and the size of each."""
    tail: str
    first_line: str
    """With its timings, it tells this run's metrics from any other's."""
    wandb_id: str | None


def _read(checkpoint: Folder) -> _Saved | None:
    try:
        return _Saved(**json.loads(checkpoint.read(HISTORY_FILE)))
    except FileNotFoundError:  # it was saved in its run folder
        return None


class History:
    """Keeps the run's metrics and sample grids there. For rank 0 alone.

    `metrics.jsonl` only grows, so it is stored once, in blocks named by their digest. Each checkpoint lists its blocks
    and holds the lines after the last one.
    """

    def __init__(self, folder: RunFolder, location: Folder) -> None:
        self._folder, self._stored = folder, location / "history"
        self._blocks: list[tuple[str, int]] = []
        self._stored_grids: set[str] = set()
        self._is_marked = False

    def _first_line(self) -> str:
        if not self._folder.metrics.is_file():
            return ""
        with self._folder.metrics.open("rb") as file:
            return file.readline().decode(errors="replace")

    def is_of_another_run(self, checkpoint: Folder) -> bool:
        saved, line = _read(checkpoint), self._first_line()
        return bool(saved and line and line != saved.first_line)

    def save(self) -> dict[str, bytes]:
        """Stores what is new. Returns the file that the checkpoint must hold."""
        if not self._is_marked:
            self._stored.overwrite(RECORD, b"")  # which keeps the grids out of any data set
            self._is_marked = True
        with self._folder.metrics.open("rb") as file:
            file.seek(sum(size for _, size in self._blocks))
            while len(block := file.read(BLOCK_BYTES) + file.readline()) > BLOCK_BYTES and block.endswith(b"\n"):
                (self._stored / "metrics").overwrite(f"{digest(block)}.jsonl", block)
                self._blocks.append((digest(block), len(block)))
        for grid in sorted(self._folder.samples.glob("step-*")):
            if _GRID.fullmatch(grid.name) and grid.name not in self._stored_grids and self._folder.owned.is_ours(grid):
                (self._stored / "samples").overwrite(grid.name, grid.read_bytes())
                self._stored_grids.add(grid.name)
        wandb_id = self._folder.wandb_id.read_text() if self._folder.wandb_id.is_file() else None
        saved = _Saved(self._blocks, block.decode(errors="replace"), self._first_line(), wandb_id)
        return {HISTORY_FILE: json.dumps(asdict(saved)).encode()}

    def restore(self, checkpoint: Folder, step: int) -> list[str]:
        """Brings the run folder up to the checkpoint. Returns warnings: lost metrics are no reason to stop training."""
        if not (saved := _read(checkpoint)):
            return []
        if saved.wandb_id:
            self._folder.write(self._folder.wandb_id, saved.wandb_id)
        self._restore_grids(step)
        lost = self._restore_metrics(saved)
        return [f"{lost} block(s) of {self._stored / 'metrics'} are lost, and so are their metrics."] if lost else []

    def _restore_grids(self, step: int) -> None:
        """Only as many as the report shows."""
        stored = self._stored / "samples"
        names = [name for name in stored.list().sizes if (match := _GRID.fullmatch(name)) and int(match[1]) <= step]
        self._stored_grids, stems = set(names), sorted({name.partition(".")[0] for name in names}, reverse=True)
        shown = {stems[at] for at in spread(len(stems), _RESTORED_GRIDS)}
        for name in names:
            if name.partition(".")[0] in shown and not (self._folder.samples / name).exists():
                self._folder.write(self._folder.samples / name, stored.read(name))

    def _restore_metrics(self, saved: _Saved) -> int:
        """Keeps as much of the file as agrees. Returns the number of blocks that the store has lost."""
        tail, lost = saved.tail.encode(), 0
        self._folder.metrics.touch()
        with self._folder.metrics.open("r+b") as file:
            for name, size in saved.blocks:
                if digest(file.read(size)) != name:
                    break
                self._blocks.append((name, size))
            else:
                if file.read(len(tail)) == tail:
                    return 0
            file.truncate(file.seek(sum(size for _, size in self._blocks)))
            for name, block in self._fetch([name for name, _ in saved.blocks[len(self._blocks) :]]):
                if digest(block) == name:
                    file.write(block)
                    self._blocks.append((name, len(block)))
                else:
                    lost += 1
            file.write(tail)
        return lost

    def _fetch(self, names: list[str]) -> Iterator[tuple[str, bytes]]:
        def fetch(name: str) -> tuple[str, bytes]:
            try:
                return name, (self._stored / "metrics").read(f"{name}.jsonl")
            except FileNotFoundError:
                return name, b""

        with ThreadPoolExecutor(_FETCHED_AT_ONCE) as pool:
            for start in range(0, len(names), _FETCHED_AT_ONCE):
                yield from pool.map(fetch, names[start : start + _FETCHED_AT_ONCE])
