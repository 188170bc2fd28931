"""Opens and checks the data of a run: the part to train on, and the part to validate on."""

from dataclasses import dataclass

from trainer.data.dataset import Dataset, Items
from trainer.data.settings import DataConfig
from trainer.distributed.world import World
from trainer.errors import InputError
from trainer.fields import AUTO
from trainer.reporting.console import Console
from trainer.tasks.base import Task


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
    defaults = resumed or DataConfig(reduced_decoding=not has_image_processor, check=AUTO, shuffle="blocks")
    if config.reduced_decoding is None:
        config.reduced_decoding = defaults.reduced_decoding
    config.check = config.check or defaults.check
    config.shuffle = config.shuffle or defaults.shuffle


def open_data(task: Task, world: World, console: Console) -> RunData:
    """One process a node reads it, since a download may go to a disk that only that node has."""
    task.progress_bar = console.progress
    data = world.from_node_main(lambda: _read(task, console))
    if len(set(world.gather(data.fingerprint))) > 1:
        raise InputError(
            "The nodes do not all see the same data. Give each the same files at data.path. If files of large data "
            "were overwritten in place, also delete index/ in each node's data.cache_dir."
        )
    return data


def _read(task: Task, console: Console) -> RunData:
    options = task.config.validation
    training = _checked(task, task.dataset(), console)
    validation = None
    if options.path:
        validation = _checked(task, task.validation_dataset(options.path), console)
        validation = validation.subset(sorted(map(int, validation.held_out_order()[: options.max_samples])))
    elif options.fraction:
        training, validation = training.split(options.fraction, options.max_samples)
    if validation:
        console.say(f"{len(validation)} sample(s) are held out for validation")
    return RunData(training, validation, training.fingerprint())


def _checked(task: Task, given: object, console: Console) -> Dataset:
    dataset = given if isinstance(given, Dataset) else Items(given)
    for line in dataset.summary:
        console.say(line)
    for warning in [*dataset.warnings, *task.check_data(dataset)]:
        console.warn(warning)
    return dataset
