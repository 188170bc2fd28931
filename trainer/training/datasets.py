"""Opens a run's data, and keeps what it validates on apart from what it trains on."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from trainer.config.schema import Config
from trainer.data import peers
from trainer.data.dataset import Dataset
from trainer.data.items import Items
from trainer.data.settings import DataConfig
from trainer.distributed.world import World
from trainer.errors import InputError
from trainer.fields import AUTO
from trainer.reporting.console import Console
from trainer.tasks.base import Task

_MOST_HELD_OUT = 256


@dataclass
class RunData:
    training: Dataset
    validation: Dataset | None
    fingerprint: str

    @property
    def parts(self) -> list[Dataset]:
        return [self.training, *([self.validation] if self.validation else [])]


def settle_data_defaults(config: DataConfig, resumed: DataConfig | None, *, has_image_processor: bool) -> None:
    """Fills in the keys that are null. A resumed run keeps its pixels, its order and its fingerprint."""
    # Bad rows can be left out of the order only if they are known before it is drawn.
    check = "start" if config.skip_unreadable and config.version != 1 else AUTO
    defaults = resumed or DataConfig(reduced_decoding=not has_image_processor, check=check, shuffle="blocks", version=2)
    if config.reduced_decoding is None:
        config.reduced_decoding = defaults.reduced_decoding
    if config.check in (None, AUTO):
        config.check = defaults.check
    config.shuffle = config.shuffle or defaults.shuffle
    config.version = config.version or defaults.version


def sharing_downloads(config: Config, world: World) -> contextlib.AbstractContextManager[None]:
    """Only where there are several nodes, and a path that is not on their disks."""
    paths = [config.data.path, config.validation.path, *(source.path for source in config.data.sources.values())]
    is_remote = any(path and not path.startswith("shapes:") and not Path(path).expanduser().exists() for path in paths)
    if world.size > world.local_size and any(world.gather(is_remote)):
        return peers.sharing_downloads(world, config.data)
    return contextlib.nullcontext()


def open_data(task: Task, world: World, console: Console) -> RunData:
    """One process a node reads it, since a download may go to a disk that only that node has."""
    task.progress_bar = console.progress
    data = world.from_node_main(lambda: _read(task, console))
    if len(set(world.gather(data.fingerprint))) > 1:
        raise InputError("The nodes do not all see the same data. Give each the same files at data.path.")
    return data


def _read(task: Task, console: Console) -> RunData:
    options, is_released = task.config.validation, task.config.data.version == 1
    training = _checked(task, task.dataset(), console)
    validation = None
    if options.path:
        validation = _checked(task, task.validation_dataset(options.path), console)
        most = options.max_samples or (_MOST_HELD_OUT if is_released else len(validation))
        if most < len(validation):
            console.say(f"Validation uses {most} of the {len(validation)} sample(s) in {options.path}")
        validation = validation.subset(validation.held_out(1, most))
    elif options.fraction:
        training, validation = training.split(options.fraction, options.max_samples or _MOST_HELD_OUT)
    if validation:
        console.say(f"{len(validation)} sample(s) are held out for validation")
        training = _without_copies(training, validation, console, is_released=is_released)
    return RunData(training, validation, training.fingerprint())


def _without_copies(training: Dataset, validation: Dataset, console: Console, *, is_released: bool) -> Dataset:
    copies = training.copies_of(validation)
    if copies and is_released:
        console.warn(f"{len(copies)} training sample(s) are copies of held-out ones, and stay under data.version=1.")
        return training
    if len(copies) == len(training):
        raise InputError(
            "Every training sample is also a validation sample, or a copy of one, so none is left to train on. Give "
            "validation.path other data, or train without validation."
        )
    if copies:
        console.say(f"Left out of training: {len(copies)} sample(s) that are copies of held-out ones")
    return training.without(copies)


def _checked(task: Task, given: object, console: Console) -> Dataset:
    dataset = given if isinstance(given, Dataset) else Items(given)
    for line in dataset.summary:
        console.say(line)
    for warning in [*dataset.warnings, *task.check_data(dataset)]:
        console.warn(warning)
    return dataset
