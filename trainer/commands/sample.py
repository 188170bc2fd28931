"""The `sample` command, as each rank runs it."""

import itertools
from pathlib import Path

from trainer.assembly import draft, fingerprint_bases, micro_batch_rows, open_task
from trainer.backends.world import World
from trainer.checkpoint import tensors
from trainer.checkpoint.resume import check_bases
from trainer.checkpoint.state import read_state
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.reporting.console import Console
from trainer.reporting.grids import make_grid
from trainer.reporting.logs import capture_library_logs
from trainer.run_data import open_data
from trainer.sampling import labelled, make_samples


def sample(config: Config, world: World, checkpoint: Path, output: Path) -> int:
    state = read_state(checkpoint)
    saved_models = state.identity.saved_models
    task, pipeline = open_task(config, world)
    capture_library_logs()
    check_bases(state.identity, fingerprint_bases(pipeline, world))
    requests = task.sample_requests(None) or task.sample_requests(
        open_data(task, world, Console(enabled=False)).training
    )
    if not requests:
        raise InputError("The task of this run makes no samples.")
    engine = draft(config, pipeline, world, task.models(), saved_models).shard()
    with world.watchdog.patient():
        restorer = tensors.Restorer(engine, checkpoint, {})
        for name in saved_models:
            restorer.load_weights(name, averaged=config.export.ema)
    labels, pictures = labelled(requests, make_samples(task, engine, requests, micro_batch_rows(config, world)))
    if world.is_main:
        candidates = (output / f"step-{state.progress.step:08d}-{number}" for number in itertools.count(1))
        folder = next(candidate for candidate in candidates if not candidate.exists())
        folder.mkdir(parents=True)
        for number, picture in enumerate(pictures):
            picture.save(folder / f"{number:03d}.png")
        make_grid(labels, pictures).save(folder / "grid.png")
        Console().say(f"Wrote {len(pictures)} picture(s) and grid.png to {folder}")
    return 0
