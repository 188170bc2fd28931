"""Makes the images that a task needs as data, such as class images, with all ranks and the base weights."""

import gc
import os
from pathlib import Path

from trainer.backends.world import World
from trainer.files import exists_now, temporary_beside
from trainer.ownership import refuse_in_the_way
from trainer.pipelines.base import Pipeline
from trainer.reporting.console import Console
from trainer.reporting.grids import as_png
from trainer.tasks.base import SampleRequest, Task
from trainer.training.assembly import draft, micro_batch_rows
from trainer.training.sampling import labelled, make_samples


def generate_missing_images(task: Task, pipeline: Pipeline, world: World, console: Console) -> None:
    task.progress_bar = console.progress
    if missing := world.from_main(task.missing_images):
        for folder in sorted({file.parent for file in missing}):
            world.check_shared(folder, "The folder for generated images")
        _generate(missing, task, pipeline, world, console)
        world.from_main(lambda: all(map(exists_now, missing)))  # its node has just missed each of them
        gc.collect()  # the sharded models are a reference cycle, and training needs their memory


def _generate(
    missing: dict[Path, SampleRequest], task: Task, pipeline: Pipeline, world: World, console: Console
) -> None:
    engine = draft(task.config, pipeline, world, task.models()).shard()
    rows = micro_batch_rows(task.config.train, world)
    files, at_once = list(missing), rows * world.size
    console.say(f"Generating {len(files)} image(s) in {files[0].parent}")
    with console.progress("generating", 0, len(files)) as update:
        for start in range(0, len(files), at_once):
            requests = [missing[file] for file in files[start : start + at_once]]
            _, images = labelled(requests, make_samples(task, engine, requests, rows))
            for file, image in list(zip(files[start:], images, strict=False))[world.rank :: world.size]:
                refuse_in_the_way([file] if os.path.lexists(file) else [], "use another folder")
                with temporary_beside(file, as_png(image)) as temporary:
                    temporary.replace(file)
            update(start + len(requests), "")
    world.barrier()
