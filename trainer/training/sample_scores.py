"""`validation.scorers`: makes an image for each held-out prompt, and scores those, alone and against the real ones."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from trainer.data.dataset import Dataset
from trainer.data.order import single_pass
from trainer.errors import InputError
from trainer.models.lora_helper import without_helper_loras
from trainer.seeding import derive_seed
from trainer.sharding.composite import Composite
from trainer.sharding.engine import Engine
from trainer.tasks.base import Sample, SampleRequest, Task
from trainer.tasks.scorers import Scores, open_scorer, scorer_label
from trainer.training.assembly import micro_batch_rows
from trainer.training.evaluation import evaluating, in_order

_KEY = "validation.scorers"
_KERNEL_ROWS = 1024  # at a time, since the whole kernel grows with the square of the set


def frechet_distance(first: torch.Tensor, second: torch.Tensor) -> float:
    """FID (Heusel et al. 2017) between two sets of features.

    With covariances A'A and B'B, the trace of the root of their product is the sum of the singular values of AB'.
    That needs no matrix root, and stays exact where there are fewer images than features.
    """
    first, second = first.double(), second.double()
    centred = ((rows - rows.mean(0)) / (len(rows) - 1) ** 0.5 for rows in (first, second))
    a, b = (torch.linalg.qr(rows, mode="r").R for rows in centred)
    between_means = (first.mean(0) - second.mean(0)).square().sum()
    return float(between_means + a.square().sum() + b.square().sum() - 2 * torch.linalg.svdvals(a @ b.T).sum())


def kernel_distance(first: torch.Tensor, second: torch.Tensor) -> float:
    """KID (Binkowski et al. 2018): the unbiased squared MMD with a cubic kernel, over all pairs, with no draws."""
    first, second = first.double(), second.double()

    def kernel(products: torch.Tensor) -> torch.Tensor:
        return (products / first.shape[1] + 1) ** 3

    def total(left: torch.Tensor, right: torch.Tensor) -> float:
        return sum(float(kernel(rows @ right.T).sum()) for rows in left.split(_KERNEL_ROWS))

    def within(rows: torch.Tensor) -> float:
        with_itself = float(kernel(rows.square().sum(1)).sum())
        return (total(rows, rows) - with_itself) / (len(rows) * (len(rows) - 1))

    return within(first) + within(second) - 2 * total(first, second) / (len(first) * len(second))


def scored_request(dataset: Dataset, index: int) -> SampleRequest:
    """Its seed is the same in every run, so that runs compare."""
    example = dataset.example(index)
    return SampleRequest(example.caption, derive_seed("validation", index), example)


class SampleScores:
    def __init__(self, task: Task, dataset: Dataset) -> None:
        """Checks all that needs no weights."""
        from trainer.data.records import Blank

        names = task.config.validation.scorers
        if not (task.is_text_to_image and task.reads_images):
            raise InputError(f"{_KEY} needs a diffusion job on images or prompts. Use Task.validation_metrics.")
        if len(set(map(scorer_label, names))) < len(names):
            raise InputError(f"{_KEY}: two of {names} have the same name, which their metrics would share.")
        for name in set(names).intersection(task.config.models) - set(task.models()):
            raise InputError(f"{_KEY}: {name} is not loaded. Add it to what {type(task).__name__}.models returns.")
        self._task, self._dataset = task, dataset
        self._scorers = {scorer_label(name): open_scorer(_KEY, name, task.pipeline) for name in names}
        self._has_images = len(dataset) > 1 and not isinstance(dataset.example(0).record.images[0], Blank)
        self._real: dict[str, torch.Tensor] = {}
        """The features of the real images, which never change."""

    def measure(self, engine: Engine) -> dict[str, float]:
        with without_helper_loras():
            made = self._score(engine, list(self._scorers), self._task.images_to_score)  # type: ignore[attr-defined]
        compared = [label for label, scores in made.items() if scores.features is not None and self._has_images]
        if compared and not self._real:
            real = self._score(engine, compared, functools.partial(_real_samples, self._task))
            self._real = {label: scores.features for label, scores in real.items() if scores.features is not None}
        metrics = {}
        for label, scores in made.items():
            if scores.values is not None:
                metrics[label if scores.features is None else f"{label}/alignment"] = float(scores.values.mean())
            elif not self._has_images:
                raise InputError(f"{_KEY}: {label} gives features, and FID needs at least 2 validation images.")
            if scores.features is not None and self._has_images:
                pair = scores.features, self._real[label]
                is_finite = all(features.isfinite().all() for features in pair)
                metrics[f"{label}/fid"] = frechet_distance(*pair) if is_finite else torch.nan
                metrics[f"{label}/kid"] = kernel_distance(*pair)
        return metrics

    def _score(
        self, engine: Engine, labels: list[str], images_of: Callable[..., Sequence[Sample]]
    ) -> dict[str, Scores]:
        world, dataset = engine.world, self._dataset
        rows = micro_batch_rows(self._task.config.train, world)

        def score(models: Composite, requests: list[SampleRequest]) -> dict[str, Scores]:
            images, prompts = images_of(models, requests), [request.label for request in requests]
            return {label: self._scorers[label](models, images, prompts) for label in labels}

        parts: list[Any] = []
        with evaluating(engine):
            for slots in single_pass(map(dataset.shape_of, range(len(dataset))), rows * world.dims.data_size):
                [share] = world.dims.share(slots, rows)
                scored = engine.run(score, [scored_request(dataset, slot.index) for slot, _ in share])
                columns = {(label, kind): own for label in labels for kind, own in vars(scored[label]).items()}
                parts.append((share, {key: own for key, own in columns.items() if own is not None}))
                world.watchdog.tick()
        joined: dict[str, Scores] = defaultdict(Scores)
        for (label, kind), column in in_order(parts, world).items():
            setattr(joined[label], kind, column)
        return joined


def _real_samples(task: Task, models: Composite, requests: Sequence[SampleRequest]) -> Sequence[Sample]:
    """As training sees them: scaled and cropped."""
    from trainer.data.samples import to_samples

    pixels = [task.pipeline.codec.pixels(request.input) for request in requests]
    return to_samples(torch.stack(pixels), task.config.data.fps)
