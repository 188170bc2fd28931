"""Opens a run's data, and keeps what it validates on apart from what it trains on."""

import contextlib
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config.schema import Config
from trainer.data import peers
from trainer.data.dataset import Dataset
from trainer.data.items import Items
from trainer.data.order import Order, weighted
from trainer.data.settings import DataConfig
from trainer.data.streams import Stream, StreamOrder, in_memory, is_stream, opened_anew
from trainer.distributed.world import World
from trainer.errors import InputError
from trainer.fields import AUTO
from trainer.reporting.console import Console
from trainer.storage.files import digest
from trainer.tasks.base import Task

_MOST_HELD_OUT = 256


@dataclass
class RunData:
    training: Dataset
    validation: Dataset | None
    fingerprint: str
    weights: np.ndarray | None = None
    """The task's own, for each training sample."""

    @property
    def size(self) -> str:
        return "A stream" if isinstance(self.training, Stream) else f"{len(self.training)} samples"

    def describe(self) -> dict[str, Any]:
        weights = "" if self.weights is None else digest(self.weights.tobytes())
        return self.training.describe(self.fingerprint) | {"row weights": weights}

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
    if isinstance(data.training, Stream) and world.size > 1:
        with world.watchdog.patient():
            firsts = world.gather(Stream(opened_anew(task.dataset)).fingerprint() if world.rank < 2 else None)
        if firsts[0] != firsts[1]:
            raise InputError(
                "The task's stream starts with other items on rank 1 than on rank 0. Rank 0 reads it for all, so it "
                "must not divide itself among the ranks, and must seed whatever it draws from."
            )
    return data


def make_order(task: Task, data: RunData, batch_size: int) -> Order | StreamOrder:
    config = task.config
    if isinstance(data.training, Stream):
        make = functools.partial(opened_anew, task.dataset)
        return StreamOrder(data.training, make, batch_size, config.seed, config.checkpoint.allow_changes)
    groups = data.training.groups() if data.weights is None else weighted(data.training.groups(), data.weights)
    return Order(groups, batch_size, None if config.data.shuffle == "none" else config.seed)


def _read(task: Task, console: Console) -> RunData:
    options, is_released = task.config.validation, task.config.data.version == 1
    given = task.dataset()
    training = _checked(task, Stream(opened_anew(task.dataset)) if is_stream(given) else given, console)
    weights, validation = _row_weights(task, given, training), None
    if options.path:
        named = task.validation_dataset(options.path)
        validation = _checked(task, in_memory(named, options.max_samples) if is_stream(named) else named, console)
        most = options.max_samples or (_MOST_HELD_OUT if is_released else len(validation))
        if most < len(validation):
            console.say(f"Validation uses {most} of the {len(validation)} sample(s) in {options.path}")
        validation = validation.subset(validation.held_out(1, most))
    elif options.fraction and isinstance(training, Stream):
        validation = training.hold_out(
            functools.partial(opened_anew, task.dataset), options.fraction, options.max_samples or _MOST_HELD_OUT
        )
    elif options.fraction:
        training, validation = training.split(options.fraction, options.max_samples or _MOST_HELD_OUT)
    if validation:
        console.say(f"{len(validation)} sample(s) are held out for validation")
    if validation and isinstance(training, Stream):
        training.held_out_keys = frozenset(validation.content_keys().tolist())
    elif validation:
        training = _without_copies(training, validation, console, is_released=is_released)
    weights = None if weights is None else training.of_samples(weights)
    if weights is not None and not weights.any():
        raise InputError("The task's row_weights are 0 for every training sample.")
    return RunData(training, validation, training.fingerprint(), weights)


def _row_weights(task: Task, given: object, dataset: Dataset) -> np.ndarray | None:
    """By row, so that they still fit once samples are held out."""
    if isinstance(dataset, Stream) and task.config.data.shuffle == "global":
        raise InputError("data.shuffle=global cannot shuffle a stream, which comes in its own order.")
    if (own := task.row_weights(given)) is None:
        return None
    if isinstance(dataset, Stream) or task.config.data.shuffle == "none":
        raise InputError("row_weights draws samples at random, which neither a stream nor data.shuffle=none allows.")
    with contextlib.suppress(TypeError, ValueError):
        weights = np.asarray(own, np.float64)
        if weights.shape == (len(dataset),) and np.isfinite(weights.sum()) and (weights >= 0).all():
            rows = np.arange(len(dataset)) if dataset.chosen is None else dataset.chosen
            return np.bincount(rows, weights)
    raise InputError(f"row_weights must give a finite number, from 0 up, for each of the {len(dataset)} samples.")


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
    dataset = given if isinstance(given, Dataset) else Items(given, has_workers=bool(task.config.data.workers))
    for line in dataset.summary:
        console.say(line)
    for warning in [*dataset.warnings, *task.check_data(dataset)]:
        console.warn(warning)
    return dataset
