"""Answers what a run needs, and which layout fits a device, in one CPU process with no weights."""

import gc
import math
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from trainer.backends.world import World
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.models import single_file
from trainer.pipelines.base import open_pipeline
from trainer.planning import budget, published
from trainer.planning.bounds import LowerBound
from trainer.planning.budget import Layout
from trainer.planning.trace import Estimate, Tracer, fake_world
from trainer.reporting.console import size
from trainer.reporting.logs import capture_library_logs
from trainer.sharding.fsdp2 import default_unit_params
from trainer.training.assembly import set_up_task


class DoesNotFit(InputError):
    """The message names the settings that would."""


class Planner:
    def __init__(self, config: Config, tracer: Tracer, world: World) -> None:
        self._config, self._tracer, self._devices = config, tracer, world.size
        self._plans = tracer.plans(config)
        self._bound = LowerBound(world.size, config.fsdp.group_size or world.local_size)
        self.on_estimate: Callable[[Estimate], None] = lambda estimate: None

    def estimate(self, layout: Layout) -> Estimate:
        return self._tracer.estimate(budget.with_layout(self._config, layout))

    def _try(self, layout: Layout) -> Estimate:
        config = budget.with_layout(self._config, layout)
        self.on_estimate(estimate := self._tracer.estimate(config))
        self._bound.learn(config, estimate)
        return estimate

    def _at_least(self, layout: Layout) -> float:
        return self._bound(budget.with_layout(self._config, layout))

    def fit(self, device_bytes: float, fixed: Collection[str]) -> tuple[Layout | None, Estimate]:
        """The fastest layout that fits, if there is one, among those that leave the `fixed` keys alone."""
        whole = [f"models.{name}.activation_checkpointing" for name, plan in self._plans.items() if not plan.blocks]
        share = math.ceil(self._config.train.batch_size / self._devices)
        rungs = budget.ladder(self._plans, self._devices, share, [*fixed, *whole])
        return budget.cheapest_that_fits(rungs, budget.room_for_tensors(device_bytes), self._try, self._at_least)

    def choose(self, device_bytes: float) -> tuple[Layout, Estimate]:
        """What `train.micro_batch_size=auto` does. Besides that, it changes only checkpointing that is not set."""
        models = self._config.models.items()
        chosen = [f"models.{n}.activation_checkpointing" for n, m in models if m.activation_checkpointing is not None]
        layout, least = self.fit(device_bytes, ["fsdp.strategy", "fsdp.offload", *chosen])
        if layout is None:
            raise DoesNotFit(self._what_would_fit(device_bytes, least))
        return layout, least

    def _what_would_fit(self, device_bytes: float, least: Estimate) -> str:
        faster = ["fsdp.strategy"] if all(plan.strategy == "full" for plan in self._plans.values()) else []
        layout, estimate = self.fit(device_bytes, faster)
        if layout is None:
            advice = (
                f"With checkpointing and offload too, its tensors still take {size(estimate.peak)}. Use more devices, "
                "smaller samples (data.resolution), models.<name>.mode=lora, or fewer trained models."
            )
        else:
            host = f", and {size(estimate.offloaded)} of host memory for each" if estimate.offloaded else ""
            overrides = " ".join(budget.as_overrides(budget.changes_to(self._config, layout)))
            advice = f"With these settings it needs {size(estimate.peak)} a device{host}:\n  {overrides}"
        return (
            f"This run does not fit: even one sample at a time needs about {size(least.peak)}, and a device of "
            f"{size(device_bytes)} has room for {size(budget.room_for_tensors(device_bytes))} of tensors.\n{advice}\n"
            "To try it anyway, set train.micro_batch_size=1."
        )


@contextmanager
def open_planner(config: Config, devices: int, nodes: int) -> Iterator[Planner]:
    """Points `config` at stand-ins for its models' files and its images."""
    config.data.conditioning_path = config.data.conditioning_column = None  # the images are generated ones
    config.data.rejected_path = config.data.rejected_column = None
    config.data.mask = config.data.mask_path = config.data.mask_column = None
    if config.fsdp.unit_params is None:
        config.fsdp.unit_params = default_unit_params(on_cpu=config.backend.name == "cpu")
    with tempfile.TemporaryDirectory() as folder, fake_world(devices, nodes) as world:
        if family := _published_family(config.pipeline.path) or published.of_own_family(config.pipeline):
            published.skeleton(family, Path(folder))
            config.pipeline.path, config.pipeline.revision, config.pipeline.config_path = folder, None, None
        for model in config.models.values():
            if model.path and model.path in published.MODEL_CONFIGS and not Path(model.path).exists():
                model.path = published.model_skeleton(model.path, Path(folder))
        pipeline = open_pipeline(config, with_weights=False)
        capture_library_logs()
        gc.disable()  # each collection would walk every library and model
        try:
            yield Planner(config, Tracer(set_up_task(config, pipeline), pipeline, world), world)
        finally:
            gc.enable()


def _published_family(path: str | None) -> str | None:
    if path and Path(path).expanduser().is_file():
        by_class = {stock_class: name for name, (stock_class, _) in reversed(published.FAMILIES.items())}
        return by_class[single_file.stock_class_of(Path(path).expanduser())]
    return None if not path or Path(path).exists() else published.HUB_IDS.get(path)
