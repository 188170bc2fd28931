"""Answers what a run needs, and which layout fits a device, in one CPU process with no weights."""

import bisect
import gc
import json
import math
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainer.config.checks import MICRO_BATCH, Layout, as_overrides, auto_keys, value_of, with_layout
from trainer.config.schema import Config
from trainer.distributed.world import World
from trainer.errors import InputError
from trainer.families import single_file
from trainer.families.base import Pipeline, open_pipeline
from trainer.families.components import Component, vae
from trainer.families.settings import PipelineConfig
from trainer.fields import AUTO, find_class
from trainer.models.pretrained import library_class
from trainer.models.settings import ModelConfig
from trainer.planning.stand_ins import fake_world
from trainer.planning.trace import Estimate, Tracer
from trainer.reporting.console import capture_library_logs, size
from trainer.sharding.fsdp2 import default_unit_params
from trainer.sharding.plan import ModelPlan
from trainer.training.assembly import micro_batch_rows, set_up_task

_CONTEXT = "context_parallel"
_WORTH_A_SEARCH = 1.1
"""A layout that is slower by less than this factor is within the error of the estimated time."""
_COARSENESS = 30  # recomputing 1/30 of the blocks too many costs 1% of a step, and saves traces
_DINOV2_BASE = {"model_type": "dinov2", "architectures": ["Dinov2Model"], "image_size": 518, "patch_size": 14}
_MODEL_CONFIGS = {
    "facebook/dinov2-base": _DINOV2_BASE,
    "stabilityai/sd-vae-ft-mse": {"_class_name": "AutoencoderKL", **vae(4)[2]},
}
"""Of models that are in no pipeline. Of any other, `plan` downloads the config."""
_CHAT_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>")
_SAVED_BYTES_A_PARAMETER = 16  # fp32 weights, Adam's two moments and an EMA
_TRACED_SAMPLE_STEPS = 2  # not every scheduler can take one
_ALLOCATOR_SHARE, _LIBRARY_BYTES = 0.1, 1e9


def micro_batch_sizes(share: int) -> list[int]:
    """From the smallest up. Any other size would take as many micro-steps as a smaller one, and more memory."""
    return sorted({math.ceil(share / micro_steps) for micro_steps in range(1, share + 1)})


def last_that_fits(values: Sequence[int], peak_of: Callable[[int], float], room: float, slack: int = 0) -> int | None:
    """Or one up to `slack` places before it. The peak must rise along `values`.

    It does so almost linearly, so interpolation needs few tries.
    """
    if peak_of(values[-1]) <= room:
        return values[-1]
    if peak_of(values[0]) > room:
        return None
    fits, too_large = 0, len(values) - 1
    distances = [abs(value - values[0]) for value in values]
    tries = 0
    while too_large - fits > 1 + slack:
        low, high = peak_of(values[fits]), peak_of(values[too_large])
        share = (room - low) / (high - low) if tries < 3 or tries % 2 == 0 else 0.5  # halving ends it on any curve
        guess = bisect.bisect_right(distances, distances[fits] + share * (distances[too_large] - distances[fits])) - 1
        guess = min(max(guess, fits + 1 + slack), too_large - 1)
        fits, too_large = (guess, too_large) if peak_of(values[guess]) <= room else (fits, guess)
        tries += 1
    return values[fits]


class Search:
    """Over where the models are held, the micro-batch, and how many blocks are recomputed. It sets only `free` keys."""

    def __init__(
        self,
        plans: Mapping[str, ModelPlan],
        free: Collection[str],
        share: int,
        room: float,
        estimate: Callable[[Layout], Estimate],
        *,
        may_replicate_state: bool = True,
    ) -> None:
        """`share` is a device's part of the batch, or the micro-batch if that is not free."""
        self._plans, self._free, self._room, self._estimate = plans, free, room, estimate
        self._may_replicate_state = may_replicate_state
        self._names = sorted((n for n in plans if not plans[n].ema_of), key=lambda name: -plans[name].parameters)
        self._sizes = micro_batch_sizes(share) if MICRO_BATCH in free else [share]
        # A frozen model keeps activations only if gradients pass through it, so it comes last.
        recomputable = [name for name in self._names if f"models.{name}.activation_checkpointing" in free]
        self._recomputable = sorted(recomputable, key=lambda name: not plans[name].trained)
        self._blocks = sum(len(plans[name].blocks) for name in recomputable)

    def fastest(self) -> Layout | None:
        sharded, offloaded = self._placements()
        for placement in (*sharded, *offloaded):
            if layout := self._fastest_with(placement):
                break
        else:
            return None
        # Sharding everything may free enough memory to repay its collectives.
        if placement in sharded[:-1] and self._is_held_back(layout, placement):
            return min(layout, self._fastest_with(sharded[-1]) or layout, key=self._seconds)
        return layout

    def most_frugal(self) -> Layout:
        sharded, offloaded = self._placements()
        return self._layout([*sharded, *offloaded][-1], self._sizes[0], self._blocks)

    def _placements(self) -> tuple[list[Layout], list[Layout]]:
        """From the fastest to the most frugal, the largest model first: those without offload, and those with it."""
        trained_whole = [name for name in self._names if self._plans[name].mode == "train"]
        sharded = [self._move(self._names, "strategy", "replicate")]
        if not self._may_replicate_state:
            sharded[0] |= self._move(trained_whole, "strategy", "grad_op")
        for names, strategy in (trained_whole, "grad_op"), (self._names[:1], "full"), (self._names, "full"):
            if (placement := sharded[-1] | self._move(names, "strategy", strategy)) != sharded[-1]:
                sharded.append(placement)
        offloaded = [sharded[-1]]
        for name in self._names:
            if (placement := offloaded[-1] | self._move([name], "offload", True)) != offloaded[-1]:
                offloaded.append(placement)
        return sharded, offloaded[1:]

    def _move(self, names: Sequence[str], option: str, value: object) -> Layout:
        """Copies that share their frozen weights must hold them in the same way."""
        move: Layout = {}
        for name in names:
            holder = self._plans[name].base_holder
            sharing = [other for other in self._names if holder and self._plans[other].base_holder == holder]
            keys = [f"models.{each}.{option}" for each in sharing or [name]]
            if all(key in self._free for key in keys):
                move |= dict.fromkeys(keys, value)
        return move

    def _layout(self, placement: Layout, size: int, recomputed: int = 0) -> Layout:
        layout = {MICRO_BATCH: size} | placement
        for name in self._recomputable:
            blocks = len(self._plans[name].blocks)
            if recomputed > 0 and blocks:
                layout[f"models.{name}.activation_checkpointing"] = True
            if 0 < recomputed < blocks:
                layout[f"models.{name}.recomputed_blocks"] = recomputed
            recomputed -= blocks
        return layout

    def _seconds(self, layout: Layout) -> float:
        return max(self._estimate(layout).busy)

    def _is_held_back(self, layout: Layout, placement: Layout) -> bool:
        """Whether it is clearly slower than it would be with all the memory that it could use."""
        return self._seconds(layout) > _WORTH_A_SEARCH * self._seconds(self._layout(placement, self._sizes[-1]))

    def _largest_size(self, placement: Layout) -> int | None:
        """With nothing recomputed."""
        return last_that_fits(self._sizes, lambda size: self._estimate(self._layout(placement, size)).peak, self._room)

    def _least_recomputed(self, placement: Layout, size: int) -> Layout | None:
        def peak_of(recomputed: int) -> float:
            return self._estimate(self._layout(placement, size, recomputed)).peak

        recomputed = last_that_fits(range(self._blocks, -1, -1), peak_of, self._room, self._blocks // _COARSENESS)
        return None if recomputed is None else self._layout(placement, size, recomputed)

    def _fastest_with(self, placement: Layout) -> Layout | None:
        plain_size = self._largest_size(placement)
        size = best = plain_size or self._sizes[0]
        if not plain_size and self._estimate(self._layout(placement, size, self._blocks)).peak > self._room:
            return None
        if self._blocks and self._is_held_back(self._layout(placement, size), placement):
            # Such small micro-batches keep the device waiting, so a larger one may repay its recomputation.
            larger = self._sizes[self._sizes.index(size) :]
            best = min(larger, key=lambda each: self._predicted_seconds(placement, each))
        recomputing = self._least_recomputed(placement, best) if best > size else None
        if plain_size:
            return min(filter(None, [self._layout(placement, size), recomputing]), key=self._seconds)
        return recomputing or self._least_recomputed(placement, size)

    def _predicted_seconds(self, placement: Layout, size: int) -> float:
        """With as little recomputation as fits. Interpolated between the extreme layouts, so it takes no new trace."""
        smallest, largest = self._sizes[0], self._sizes[-1]
        by_rows = (size - smallest) / (largest - smallest)
        by_micro_steps = (largest - math.ceil(largest / size)) / (largest - 1)
        peaks, times = [], []
        for recomputed in 0, self._blocks:
            low, high = (self._estimate(self._layout(placement, each, recomputed)) for each in (smallest, largest))
            peaks.append(_between(low.peak, high.peak, by_rows))
            times.append(max(_between(a, b, by_micro_steps) for a, b in zip(low.busy, high.busy, strict=True)))
        if peaks[1] > self._room:
            return math.inf
        if peaks[0] <= self._room:
            return times[0]
        return _between(times[0], times[1], (peaks[0] - self._room) / (peaks[0] - peaks[1]))


def _between(start: float, end: float, share: float) -> float:
    return start + share * (end - start)


def use_skeletons(options: PipelineConfig, models: Iterable[ModelConfig], folder: Path) -> None:
    """Points the paths whose architectures are known at skeletons in `folder`."""
    family: Any = find_class("pipeline._target_", options._target_, Pipeline)
    path = Path(options.path or "").expanduser()
    if path.is_file() and family.published:  # it has no configs of its own
        file = family.open_single_file(options.path)
        configs = options.config_path or single_file.configs_for(file, family)
        if configs in family.published and not Path(configs).exists():
            write_skeleton(family, family.published[configs], folder)
            options.revision, options.config_path = None, str(folder)
    elif options.path in family.published and not path.exists():
        write_skeleton(family, family.published[options.path], folder)
        options.path, options.revision, options.config_path = str(folder), None, None
    for model in models:
        if model.path and model.path in _MODEL_CONFIGS and not Path(model.path).exists():
            home = folder / model.path
            home.mkdir(parents=True, exist_ok=True)
            (home / "config.json").write_text(json.dumps(_MODEL_CONFIGS[model.path]))
            model.path = str(home)


def write_skeleton(family: Any, components: Mapping[str, Component], folder: Path) -> None:
    """A diffusers folder whose tokenizers have the right length, but not the real words."""
    index: dict[str, Any] = {"_class_name": family.stock_class}
    for name, (library, class_name, options) in components.items():
        index[name] = [library, class_name]
        (folder / name).mkdir(parents=True, exist_ok=True)
        added: dict[str, Any] = {"_class_name": class_name} if library == "diffusers" else {}
        if name.startswith("text_encoder"):
            tokenizer = _clip_tokenizer() if class_name.startswith(("CLIP", "T5", "UMT5")) else _chat_tokenizer()
            index[name.replace("text_encoder", "tokenizer")] = ["transformers", type(tokenizer).__name__]
            tokenizer.save_pretrained(folder / name.replace("text_encoder", "tokenizer"))
            if "vision_config" in options:
                added["image_token_id"] = tokenizer.convert_tokens_to_ids("<|image_pad|>")
        (folder / name / "config.json").write_text(json.dumps(options | added))
    scheduler = "DDPMScheduler" if "unet" in components else "FlowMatchEulerDiscreteScheduler"
    library_class("diffusers", scheduler)().save_pretrained(folder / "scheduler")
    index["scheduler"] = ["diffusers", scheduler]
    (folder / "model_index.json").write_text(json.dumps(index))
    family.finish_skeleton(folder)


def _clip_tokenizer() -> Any:
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import CLIPTokenizer

    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    return CLIPTokenizer(vocab={token: at for at, token in enumerate(tokens)}, merges=[], model_max_length=77)


def _chat_tokenizer() -> Any:
    """A token for each word, so that a template takes about as much of a prompt as it really does."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"word": 0}, unk_token="word"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.add_special_tokens(list(_CHAT_TOKENS))
    template = "<|im_start|>user {{ messages[0].content }}<|im_end|>"
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token=_CHAT_TOKENS[0], chat_template=template)


def room_for_tensors(device_bytes: float) -> float:
    """Less a share for the allocator's slack, and what CUDA, cuDNN and NCCL take for themselves."""
    return device_bytes * (1 - _ALLOCATOR_SHARE) - min(_LIBRARY_BYTES, device_bytes / 8)


def keys_to_choose(config: Config, world: World) -> list[str]:
    """Those that are `auto`. On one device, all strategies are the same."""
    return [key for key in auto_keys(config) if world.size > 1 or not key.endswith(".strategy")]


class DoesNotFit(InputError):
    """The message names the settings that would."""


@dataclass
class Workload:
    """What a run knows of its data and its host, and a plan does not."""

    caption_tokens: int | None = None
    """Of the longest caption."""
    cache_entries: dict[str, int] = field(default_factory=dict)
    """By encoder."""
    cache_room: float = 0
    """The bytes that `data.cache=auto` may fill."""
    snapshot_room: float = math.inf
    """The host's bytes that one rank's background save may take."""

    def has_room_for(self, entry_bytes: Mapping[str, int]) -> bool:
        return sum(count * entry_bytes.get(model, 0) for model, count in self.cache_entries.items()) <= self.cache_room


class Planner:
    def __init__(self, config: Config, tracer: Tracer, world: World, workload: Workload) -> None:
        self._config, self.tracer, self._world, self._workload = config, tracer, world, workload
        self._plans = tracer.plans(config)
        self.on_estimate: Callable[[Estimate], object] = lambda estimate: None

    def estimate(self, layout: Layout) -> Estimate:
        return self.tracer.estimate(with_layout(self._config, layout))

    def find_layout(self, device_bytes: float, fixed: Collection[str]) -> tuple[Layout | None, Estimate]:
        """The fastest layout that fits, if there is one, among those that leave the `fixed` keys alone."""
        options = ["activation_checkpointing", "offload", *["strategy"] * (self._world.size > 1)]
        keys = [
            f"models.{n}.{option}" for n in self._config.models for option in options if f"fsdp.{option}" not in fixed
        ]
        free = [key for key in (MICRO_BATCH, *keys) if key not in fixed]
        layout, estimate = self._search(device_bytes, free)
        if _CONTEXT in fixed or (layout is not None and not self._offloads_training(layout)):
            return layout, estimate
        # One sample is too much for a device. Splitting its tokens costs a step less than offload does.
        found = layout, estimate
        for degree in self._larger_degrees():
            layout, estimate = self._search(device_bytes, free, {_CONTEXT: degree})
            if layout is not None and not self._offloads_training(layout):
                return layout, estimate
            if found[0] is None:
                found = layout, estimate
        return found

    def _offloads_training(self, layout: Layout) -> bool:
        return any(layout.get(f"models.{name}.offload") for name in self._plans)

    def _larger_degrees(self) -> list[int]:
        """Of context parallelism."""
        devices = self._world.size
        degrees = [each for each in range(self._config.context_parallel + 1, devices + 1) if devices % each == 0]
        return degrees if degrees and self.tracer.can_split_tokens() else []

    def choose(self, device_bytes: float) -> tuple[Layout, Estimate]:
        """The keys that are `auto`. With the micro-batch, it also chooses checkpointing that is not set."""
        free = keys_to_choose(self._config, self._world)
        if MICRO_BATCH not in free:  # then the user wants it tried, even if it seems not to fit
            layout, estimate = self._search(device_bytes, free)
            return {"data.cache": bool(self.tracer.cached)} if layout is None else layout, estimate
        free += [f"models.{name}.activation_checkpointing" for name in self.recomputable()]
        layout, estimate = self._search(device_bytes, free)
        if layout is None:
            raise DoesNotFit(self._what_would_fit(device_bytes, estimate))
        return layout, estimate

    def recomputable(self) -> list[str]:
        """The models that have blocks, and whose checkpointing the user has left open."""
        unset = [n for n, m in self._config.models.items() if m.activation_checkpointing is None and not m.recomputes]
        return [name for name, plan in self._plans.items() if plan.blocks and name in unset]

    def _search(
        self, device_bytes: float, free: Collection[str], given: Layout | None = None
    ) -> tuple[Layout | None, Estimate]:
        """Each layout includes what is `given`. If none fits, the estimate is of the most frugal one."""
        given = given or {}
        config, room = with_layout(self._config, given), room_for_tensors(device_bytes)
        world = self.tracer.world_of(config)
        # Each rank would keep its own copy of an offloaded replica in the host's memory.
        settled = [f"models.{name}.strategy" for name, model in config.models.items() if model.offload]
        settled += [f"models.{n}.activation_checkpointing" for n, m in config.models.items() if m.recomputed_blocks]
        free = [key for key in free if key not in settled]
        # An encoder that only fills a cache has the device to itself, and its layout costs a step nothing.
        of_caches: Layout = {
            f"models.{encoding.model}.offload": True
            for encoding in self.tracer.cached
            if f"models.{encoding.model}.offload" in free and self.tracer.caching_peak(config, encoding, 1) > room
        }
        of_caches |= {"data.cache": True} if config.data.cache == AUTO and self.tracer.cached else {}
        tried: dict[str, Estimate] = {}

        def estimate(layout: Layout) -> Estimate:
            if str(layout) not in tried:
                tried[str(layout)] = self.tracer.estimate(with_layout(config, of_caches | layout), room)
                self.on_estimate(tried[str(layout)])
            return tried[str(layout)]

        share = math.ceil(config.train.batch_size / world.dims.data_size)
        rows = share if MICRO_BATCH in free else micro_batch_rows(config.train, world)
        search = Search(self._plans, free, rows, room, estimate, may_replicate_state=self._host_holds_replicas())
        if (layout := search.fastest()) is None:
            return None, self.estimate(given | of_caches | search.most_frugal())
        chosen = {key: value for key, value in layout.items() if key != MICRO_BATCH or key in free}
        return given | chosen | of_caches, estimate(layout)

    def _host_holds_replicas(self) -> bool:
        """For a background save, each rank copies all of the weights and optimizer state that it holds."""
        parameters = sum(plan.parameters for plan in self._plans.values() if plan.mode == "train")
        snapshot = _SAVED_BYTES_A_PARAMETER * parameters * self._config.checkpoint.asynchronous
        return snapshot <= self._workload.snapshot_room

    def _what_would_fit(self, device_bytes: float, least: Estimate) -> str:
        faster = ["fsdp.strategy"] if all(self._config.models[n].strategy == "full" for n in self._plans) else []
        layout, estimate = self.find_layout(device_bytes, faster)
        if layout is None:
            advice = (
                f"With checkpointing and offload too, its tensors still take {size(estimate.peak)}. Use more devices, "
                "smaller samples (data.resolution), models.<name>.mode=lora, data.cache=true, or fewer trained models."
            )
        else:
            host = f", and {size(estimate.offloaded)} of host memory for each" if estimate.offloaded else ""
            changes = {key: value for key, value in layout.items() if value_of(self._config, key) != value}
            overrides = " ".join(as_overrides(changes))
            advice = f"With these settings it needs {size(estimate.peak)} a device{host}:\n  {overrides}"
        phase = max(least.phases, key=least.phases.__getitem__)
        return (
            f"This run does not fit: even one sample at a time needs about {size(least.peak)} for "
            f"{phase}, and a device of {size(device_bytes)} has room for "
            f"{size(room_for_tensors(device_bytes))} of tensors.\n{advice}\n"
            "To try it anyway, set train.micro_batch_size=1."
        )


@contextmanager
def open_planner(config: Config, devices: int, nodes: int, workload: Workload) -> Iterator[Planner]:
    """Points `config` at stand-ins for its models' files and its images."""
    config.sample.steps = min(config.sample.steps, _TRACED_SAMPLE_STEPS)
    config.data.conditioning_path = config.data.conditioning_column = None  # the images are generated ones
    config.data.rejected_path = config.data.rejected_column = None
    config.data.mask = config.data.mask_path = config.data.mask_column = None
    if config.fsdp.unit_params is None:
        config.fsdp.unit_params = default_unit_params(on_cpu=config.backend.name == "cpu")
    with tempfile.TemporaryDirectory() as folder, fake_world(devices, nodes) as world:
        use_skeletons(config.pipeline, config.models.values(), Path(folder))
        pipeline = open_pipeline(config, with_weights=False)
        if workload.caption_tokens and pipeline.masks_prompts:
            pipeline.limit_captions(workload.caption_tokens)
        capture_library_logs()
        gc.disable()  # each collection would walk every library and model
        try:
            yield Planner(config, Tracer(set_up_task(config, pipeline), world, workload.has_room_for), world, workload)
        finally:
            gc.enable()
