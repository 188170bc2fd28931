"""Makes the images that a task needs as data, such as class images, with all ranks and the run's first weights."""

import gc
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from trainer.checkpoint.dcp_storage import reported
from trainer.checkpoint.tensors import Restorer
from trainer.distributed.world import World
from trainer.errors import InputError
from trainer.families.base import Pipeline
from trainer.reporting.console import Console
from trainer.storage.files import write_atomically
from trainer.storage.folders import Folder
from trainer.storage.ownership import refuse_in_the_way
from trainer.tasks.base import SampleRequest, Task
from trainer.training.assembly import micro_batch_rows
from trainer.training.caching import shard_for_samples
from trainer.training.resume import Start, first_start
from trainer.training.sampling import labelled, make_samples

Name = tuple[str, ...]
"""The end of a file's path, which is the same on nodes that keep it in different places."""


def generate_missing_images(
    task: Task, pipeline: Pipeline, world: World, console: Console, start: Start, stored: Folder | None = None
) -> None:
    """Each node ends up with the same files, whether or not they share a disk.

    A node that has replaced a lost one takes copies, from another node or from `stored`, since a new image could differ
    by rounding.
    """
    task.progress_bar = console.progress
    own = world.from_node_main(task.missing_images)
    wanted = {_name(file): (file, request) for each in world.gather(own) for file, request in each.items()}
    files = {_name(file): file for file in list(own)[world.local_rank :: world.local_size]}
    for folder in {file.parent for file in own}:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"The folder for generated images: cannot write to {folder}: {error.strerror}.") from None
    held = [name for name, (file, _) in wanted.items() if file not in own and not world.local_rank and file.is_file()]
    for name, holder in {name: rank for rank, names in enumerate(world.gather(held)) for name in names}.items():
        file, _ = wanted.pop(name)
        _write(files.get(name), world.gather(file.read_bytes() if world.rank == holder else b"")[holder])
    if wanted and stored:
        with world.watchdog.patient(), reported(f"Cannot read {stored}"):
            for name, kept in world.from_main(lambda: _kept_in(stored, wanted)).items():
                del wanted[name]
                if name in files:
                    _write(files[name], (stored / name[0]).read(kept))
            world.barrier()
    if wanted:
        console.say(f"Generating {len(wanted)} image(s) in {next(iter(wanted.values()))[0].parent}")
        requests = {name: request for name, (_, request) in wanted.items()}
        for name, content in _generate(requests, task, world, console, first_start(start, task.config)):
            if stored and world.is_main:
                _keep(stored, name, content)
            _write(files.get(name), content)
        pipeline.caches.clear()
        gc.collect()  # the sharded models are a reference cycle, and training needs their memory
    world.barrier()


def _name(file: Path) -> Name:
    return file.parts[-2:]


def _kept_in(stored: Folder, names: Collection[Name]) -> dict[Name, str]:
    whole = {
        (folder, kept.removesuffix(f".{size}")): kept
        for folder in {name[0] for name in names}
        for kept, size in (stored / folder).list().sizes.items()
    }
    return {name: whole[name] for name in names if name in whole}


def _keep(stored: Folder, name: Name, content: bytes) -> None:
    """The size in its name tells a whole file from one that a kill has cut."""
    with reported(f"Cannot write to {stored}"):
        (stored / name[0]).overwrite(f"{name[1]}.{len(content)}", content)


def _generate(
    wanted: dict[Name, SampleRequest], task: Task, world: World, console: Console, first: Start
) -> Iterator[tuple[Name, bytes]]:
    from trainer.reporting.grids import as_png

    changed = first.state.progress.changed_state if first.state else []
    engine = shard_for_samples(task, list(wanted.values()), first.saved_models, changed, world)
    if first.checkpoint:
        with world.watchdog.patient():
            restorer = Restorer(engine, first.checkpoint, {})
            restorer.load_changed_state(with_task=False)
            for name, saved_as in first.weights_of.items():
                restorer.load_weights(name, saved_as=saved_as)
    rows = micro_batch_rows(task.config.train, world)
    names, at_once = list(wanted), rows * world.dims.data_size
    with console.progress("generating", 0, len(names)) as update:
        for start in range(0, len(names), at_once):
            requests = [wanted[name] for name in names[start : start + at_once]]
            _, images = labelled(requests, make_samples(task, engine, requests, rows))
            yield from zip(names[start:], map(as_png, images), strict=False)
            update(start + len(requests), "")


def _write(file: Path | None, content: bytes) -> None:
    """Another node on the same disk may have been first."""
    if not file:
        return
    is_in_the_way = os.path.lexists(file) and not (file.is_file() and file.read_bytes() == content)
    refuse_in_the_way([file] if is_in_the_way else [], "use another folder")
    write_atomically(file, content)
