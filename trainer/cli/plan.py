"""The `plan` command: one CPU process, no weights."""

import json
import sys
from collections.abc import Collection
from dataclasses import asdict
from typing import Any

from trainer.config.checks import Layout, apply_device_defaults, as_overrides, auto_keys
from trainer.config.schema import Config
from trainer.errors import EXIT_FAILURE, InputError, no_effect
from trainer.fields import AUTO
from trainer.planning.planner import Offer, Workload, open_planner, room_for_tensors
from trainer.planning.trace import Estimate
from trainer.reporting.console import Console, size
from trainer.reporting.reporter import PLAN_COLUMNS, plan_rows


def plan(
    config: Config,
    nodes: int,
    budget: float | None,
    caption_tokens: int | None,
    given: Collection[str],
    *,
    as_json: bool,
) -> int:
    """`budget` is a device's nominal size in bytes. The keys that were `given` are not changed to meet it."""
    if config.backend.name == "xla" or config.fsdp.engine != "fsdp2":
        raise InputError("plan traces the FSDP2 engine. Leave out backend=xla and fsdp.engine for a rough figure.")
    if budget and config.backend.memory_gb:
        raise InputError("Give --budget, which searches all layouts, or backend.memory_gb, which shows auto's choice.")
    if budget or config.backend.memory_gb:
        apply_device_defaults(config, config.backend.name)
    elif config.train.micro_batch_size == AUTO:  # with no memory to choose for
        config.train.micro_batch_size = None
    on_cpu, automatic = config.backend.name == "cpu", auto_keys(config)
    automatic += ["fsdp.strategy"] * (config.fsdp.strategy == AUTO)
    devices = config.devices or (2 if on_cpu else 1)
    if config.precision.compute == "auto":
        config.precision.compute = "fp32" if on_cpu else "bf16"
    layout: Layout | None = {}
    offers: list[Offer] = []
    with open_planner(config, devices, nodes, Workload(caption_tokens)) as planner:
        if caption_tokens and not planner.tracer.pipeline.masks_prompts:
            print("warning:", no_effect("--caption-tokens", "this family's prompts have one length"), file=sys.stderr)
        if budget:
            planner.on_estimate = lambda tried: print(f"Tried a layout that needs {size(tried.peak)}.", file=sys.stderr)
            fixed = [key for key in given if key not in automatic]
            layout, estimate = planner.find_layout(budget, fixed)
            offers = list(planner.offers(budget, fixed, layout))
        elif config.backend.memory_gb and automatic:
            layout, estimate = planner.choose(budget := 1e9 * config.backend.memory_gb)
        else:
            estimate = planner.estimate({})
    overrides = as_overrides(layout or {})
    if as_json:
        fit: dict[str, Any] = {"budget": budget, "fits": layout is not None, "overrides": overrides}
        fit = fit | {"offers": list(map(_plain_offer, offers))} if budget else {}
        print(json.dumps({"devices": devices, "nodes": nodes, **_plain(estimate), **fit}, indent=1))
    else:
        _show(estimate, devices, nodes)
        Console().say(_verdict(budget, layout))
        _show_offers(offers, devices)
    return EXIT_FAILURE if layout is None else 0


def _verdict(budget: float | None, layout: Layout | None) -> str:
    if not budget:
        return "The peaks are of tensors. Add --budget with a card's size to find a layout that fits it."
    device = f"a device of {size(budget)}, which has room for {size(room_for_tensors(budget))} of tensors"
    if layout is None:
        return f"No layout fits {device}. This is the most frugal one."
    return f"This fits {device}:\n  {' '.join(as_overrides(layout)) or '(no further settings)'}"


def _plain_offer(offer: Offer) -> dict[str, Any]:
    settings = {"settings": as_overrides(offer.trade), "overrides": as_overrides(offer.layout or {})}
    return settings | {
        "fits": offer.layout is not None,
        "peak": offer.estimate.peak,
        "offloaded": offer.estimate.offloaded,
    }


def _show_offers(offers: list[Offer], devices: int) -> None:
    console = Console()
    if offers:
        console.say("\nThese change the result:")
    for offer in offers:
        estimate, overrides = offer.estimate, " ".join(as_overrides(offer.layout or {}))
        host = f"{size(devices * estimate.offloaded)} of host memory" if estimate.offloaded else "no offload"
        outcome = "fits" if offer.layout is not None else "does not fit"
        console.say(f"{' '.join(as_overrides(offer.trade))} {outcome}, in {size(estimate.peak)} and with {host}")
        if overrides:
            console.say(f"  {overrides}")


def _plain(estimate: Estimate) -> dict[str, Any]:
    fields = {key: value for key, value in vars(estimate).items() if key not in ("plans", "streamed", "busy")}
    return {"models": {name: asdict(plan) for name, plan in estimate.plans.items()}, "peak": estimate.peak, **fields}


def _show(estimate: Estimate, devices: int, nodes: int) -> None:
    console = Console()
    sharing = f", {estimate.context_parallel} to a sample," if estimate.context_parallel > 1 else ""
    console.say(
        f"An estimate for {nodes} node(s) x {devices} device(s){sharing} x micro-batch {estimate.micro_batch_size} "
        f"x {estimate.accumulation} accumulation step(s)"
    )
    console.table(PLAN_COLUMNS, plan_rows(estimate.plans.values()))
    training = estimate.phases["training"], *estimate.device.values()
    console.table(["a training step's peak", *estimate.device], [list(map(size, training))])
    console.table(["a device's peak", *estimate.phases], [list(map(size, (estimate.peak, *estimate.phases.values())))])
    host = f"{size(devices * estimate.offloaded)} offloaded, and {size(devices * estimate.snapshot)} during a save"
    host += f"\nStreamed from the host a step: {size(estimate.uploaded)}" if estimate.uploaded else ""
    moved = [
        f"{count} {name} of {size(estimate.communicated[name])} in all" for name, count in estimate.collectives.items()
    ]
    console.say(
        f"Arithmetic a sample: {estimate.flops_per_sample / 1e12:.3g} TFLOPs, counting any recomputation\n"
        f"Host memory a node: {host}\nCommunication a step: {', '.join(moved) or 'none'}\n"
        f"Checkpoint: {size(estimate.checkpoint)}"
    )
