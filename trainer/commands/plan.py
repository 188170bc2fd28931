"""The `plan` command: one CPU process, no weights."""

import json
import math
import sys
import tempfile
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trainer.assembly import set_up_task
from trainer.config.schema import Config
from trainer.errors import EXIT_FAILURE, InputError
from trainer.pipelines import published, single_file
from trainer.pipelines.base import open_pipeline
from trainer.planning.budget import Layout, cheapest_that_fits, ladder, with_layout
from trainer.planning.trace import Estimate, Tracer, fake_world
from trainer.reporting.console import Console
from trainer.reporting.logs import capture_library_logs
from trainer.reporting.reporter import PLAN_COLUMNS, plan_rows


def plan(config: Config, nodes: int, budget: float | None, given: Collection[str], *, as_json: bool) -> int:
    """`budget` is in bytes a device. The keys that were `given` are not changed to meet it."""
    if config.backend.name == "xla" or config.fsdp.engine != "fsdp2":
        raise InputError("plan traces the FSDP2 engine. Leave out backend=xla and fsdp.engine for a rough figure.")
    on_cpu = config.backend.name == "cpu"
    devices = config.devices or (2 if on_cpu else 1)
    if config.precision.compute == "auto":
        config.precision.compute = "fp32" if on_cpu else "bf16"
    config.data.conditioning_path = config.data.conditioning_column = None  # the pictures are generated ones
    with tempfile.TemporaryDirectory() as folder, fake_world(devices, nodes) as world:
        if family := _published_family(config.pipeline.path):
            published.skeleton(family, Path(folder))
            config.pipeline.path, config.pipeline.revision, config.pipeline.config_path = folder, None, None
        pipeline = open_pipeline(config, with_weights=False)
        capture_library_logs()
        tracer, layout = Tracer(set_up_task(config, pipeline), pipeline, world), None
        if budget:
            rungs = ladder(tracer.plans(config), world.size, math.ceil(config.train.batch_size / world.size), given)

            def try_layout(rung: Layout) -> Estimate:
                tried = tracer.estimate(with_layout(config, rung))
                print(f"Tried a layout that needs {_size(tried.peak)}.", file=sys.stderr)
                return tried

            layout, estimate = cheapest_that_fits(rungs, budget, try_layout)
        else:
            estimate = tracer.estimate(config)
    overrides = layout and [f"{key}={str(value).lower()}" for key, value in layout.items()]
    if as_json:
        fit = {"budget": budget, "fits": layout is not None, "overrides": overrides or []} if budget else {}
        print(json.dumps({"devices": devices, "nodes": nodes, **_plain(estimate), **fit}, indent=1))
    else:
        _show(estimate, devices, nodes)
        if budget:
            fits = f"This fits {_size(budget)}:\n  {' '.join(overrides or ['(no further settings)'])}"
            Console().say(
                fits if layout is not None else f"No layout fits {_size(budget)}. This is the most frugal one."
            )
    return EXIT_FAILURE if budget and layout is None else 0


def _published_family(path: str | None) -> str | None:
    if path and Path(path).expanduser().is_file():
        by_class = {stock_class: name for name, (stock_class, _) in reversed(published.FAMILIES.items())}
        return by_class[single_file.stock_class_of(Path(path).expanduser())]
    return None if not path or Path(path).exists() else published.HUB_IDS.get(path)


def _plain(estimate: Estimate) -> dict[str, Any]:
    fields = {key: value for key, value in vars(estimate).items() if key != "plans"}
    return {"models": {name: asdict(plan) for name, plan in estimate.plans.items()}, "peak": estimate.peak, **fields}


def _size(size: float) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"


def _show(estimate: Estimate, devices: int, nodes: int) -> None:
    console = Console()
    console.say(
        f"An estimate for {nodes} node(s) x {devices} device(s) x {estimate.micro_batch_size} at once "
        f"x {estimate.accumulation} accumulation step(s)"
    )
    console.table(PLAN_COLUMNS, plan_rows(estimate.plans.values()))
    console.table(
        ["a device's peak", *estimate.device], [[_size(size) for size in (estimate.peak, *estimate.device.values())]]
    )
    host = f"{_size(devices * estimate.offloaded)} offloaded, and {_size(devices * estimate.snapshot)} during a save"
    moved = [
        f"{count} {name} of {_size(estimate.communicated[name])} in all" for name, count in estimate.collectives.items()
    ]
    console.say(
        f"Host memory a node: {host}\nCommunication a step: {', '.join(moved) or 'none'}\n"
        f"Checkpoint: {_size(estimate.checkpoint)}\n"
        "The peak is of tensors in a training step. Leave 10% and about 1 GB for the allocator, libraries and sampling."
    )
