"""The `sample` command, as each rank runs it."""

import itertools
import os
from pathlib import Path

from trainer.checkpoint import tensors
from trainer.config.schema import Config
from trainer.distributed.world import World
from trainer.errors import InputError
from trainer.reporting.console import Console
from trainer.reporting.grids import as_png, make_grid
from trainer.reporting.logs import capture_library_logs
from trainer.runs.identity import check_base, follow_checkpoint
from trainer.runs.state import read_state
from trainer.storage.files import OwnedFolder
from trainer.storage.folders import Folder
from trainer.training.assembly import micro_batch_rows, open_task
from trainer.training.evaluation import labelled, make_samples
from trainer.training.preparation import shard_for_samples
from trainer.training.run import open_data


def sample(config: Config, world: World, checkpoint: Folder, output: Path) -> int:
    state = read_state(checkpoint)
    saved_models = state.identity.saved_models
    task, pipeline = open_task(config, world)
    capture_library_logs()
    console = Console(enabled=world.is_main)
    for warning in pipeline.sample_warnings():
        console.warn(warning)
    world.from_main(lambda: check_base(state.identity, pipeline, allow_changes=config.checkpoint.allow_changes))
    follow_checkpoint(pipeline.specs, checkpoint, state.identity.whole_models)
    pipeline.follow_adapters(state.identity.config.models)
    requests = task.sample_requests(None) or task.sample_requests(
        open_data(task, world, Console(enabled=False)).training
    )
    if not requests:
        raise InputError("The task of this run makes no samples.")
    changed = state.progress.changed_state
    engine = shard_for_samples(task, requests, saved_models, changed, world)
    engine.state.add_task(task, changed)
    with world.watchdog.patient():
        restorer = tensors.Restorer(engine, checkpoint, {})
        restorer.load_changed_state(with_task=True)
        for name in saved_models:
            restorer.load_weights(name, averaged=config.export.ema)
    rows = micro_batch_rows(config.train, world)
    labels, images = labelled(requests, make_samples(task, engine, requests, rows, console.progress))
    if world.is_main:
        candidates = (output / f"step-{state.progress.step:08d}-{number}" for number in itertools.count(1))
        folder = next(candidate for candidate in candidates if not os.path.lexists(candidate))
        folder.mkdir(parents=True)
        named = {f"{number:03d}.png": image for number, image in enumerate(images)}
        owned = OwnedFolder(folder)  # its record also keeps these images out of any data set
        for name, image in (named | {"grid.png": make_grid(labels, images)}).items():
            owned.write(folder / name, as_png(image))
        console.say(f"Wrote {len(images)} image(s) and grid.png to {folder}")
    return 0
