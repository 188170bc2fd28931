"""Answers what a run needs, and which layout fits a device, in one CPU process with no weights."""

import gc
import json
import math
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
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
from trainer.planning.search import Search, blocks_that_fit, resident_key
from trainer.planning.stand_ins import fake_world
from trainer.planning.trace import Estimate, Tracer
from trainer.planning.trades import trades
from trainer.reporting.console import capture_library_logs, size
from trainer.sharding.fsdp2 import default_unit_params
from trainer.training.assembly import micro_batch_rows, set_up_task

_CONTEXT, _IN_BACKWARD = "context_parallel", "train.step_in_backward"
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
_SEE_THE_OFFERS = "`plan` with --budget shows what models.<name>.quantize or a smaller optimizer would save."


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
    offload_room: float = math.inf
    """And its offload."""

    def has_room_for(self, entry_bytes: Mapping[str, int]) -> bool:
        return sum(count * entry_bytes.get(model, 0) for model, count in self.cache_entries.items()) <= self.cache_room


@dataclass
class Offer:
    """What a trade of precision for memory would buy."""

    trade: Layout
    layout: Layout | None
    estimate: Estimate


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
        keys += map(resident_key, self._config.models)
        # A family switches it off for a frozen model that cannot be recomputed.
        ruled_out = [n for n, m in self._config.models.items() if m.activation_checkpointing is False and not m.trained]
        kept = [*fixed, *(f"models.{name}.activation_checkpointing" for name in ruled_out)]
        free = [key for key in (MICRO_BATCH, *keys) if key not in kept]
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

    def offers(self, device_bytes: float, fixed: Collection[str], found: Layout | None) -> Iterator[Offer]:
        """Beside the layout that `find_layout` has `found`. One that needs no offload is only estimated again."""
        for trade in trades(self._config, self._plans, fixed, self._world.size):
            is_roomy = found is not None and not self._offloads_training(found) and _IN_BACKWARD not in trade
            try:
                if is_roomy and found is not None:
                    yield Offer(trade, found, self.estimate(found | trade))
                    continue
                planner = Planner(with_layout(self._config, trade), self.tracer, self._world, self._workload)
                planner.on_estimate = self.on_estimate
                yield Offer(trade, *planner.find_layout(device_bytes, fixed))
            except InputError:  # as for a model that has no linear layer to quantise
                continue

    def _offloads_training(self, layout: Layout) -> bool:
        return any(layout.get(f"models.{name}.offload") for name in self._plans)

    def _larger_degrees(self) -> list[int]:
        """Of context parallelism."""
        devices = self._world.size
        degrees = [each for each in range(self._config.context_parallel + 1, devices + 1) if devices % each == 0]
        return degrees if degrees and self.tracer.can_split_tokens() else []

    def choose(self, device_bytes: float) -> tuple[Layout, Estimate]:
        """The keys that are `auto`. With the micro-batch, it also chooses unset checkpointing and streaming."""
        free = keys_to_choose(self._config, self._world)
        if MICRO_BATCH not in free:  # then the user wants it tried, even if it seems not to fit
            layout, estimate = self._search(device_bytes, free)
            return {"data.cache": bool(self.tracer.cached)} if layout is None else layout, estimate
        free += [f"models.{name}.activation_checkpointing" for name in self.recomputable()]
        self.tracer.until_chosen = dict.fromkeys(self._streaming_keys())
        layout, estimate = self._search(device_bytes, [*free, *self.tracer.until_chosen])
        self.tracer.until_chosen = {}
        if layout is None:
            raise DoesNotFit(self._what_would_fit(device_bytes, estimate))
        if estimate.offloaded > self._workload.offload_room:
            raise DoesNotFit(
                f"This run does not fit: on a device of {size(device_bytes)} it keeps {size(estimate.offloaded)} in "
                f"the host's memory, which has room for {size(self._workload.offload_room)}. {_SEE_THE_OFFERS}"
            )
        return layout, estimate

    def _streaming_keys(self) -> list[str]:
        """Those that are unset. Several devices shard a model instead, and a CPU has no host to stream from."""
        models, may_start = self._config.models, self._world.size == 1 and self._config.backend.name != "cpu"
        frozen = [name for name, model in models.items() if model.mode != "train"]
        keys = [resident_key(name) for name in frozen] + [f"models.{name}.offload" for name in frozen if may_start]
        return [key for key in keys if value_of(self._config, key) is None]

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
        searched = [key for key in free if key != MICRO_BATCH or not config.train.step_in_backward]
        search = Search(self._plans, searched, rows, room, estimate, may_replicate_state=self._host_holds_replicas())
        if (layout := search.fastest()) is None:
            return None, self.estimate(given | of_caches | search.most_frugal())
        chosen = {key: value for key, value in layout.items() if key != MICRO_BATCH or key in free}
        of_encoders = self._resident_in_encoders(with_layout(config, of_caches | layout), free, room)
        return given | chosen | of_caches | of_encoders, estimate(layout | of_encoders)

    def _resident_in_encoders(self, config: Config, free: Collection[str], room: float) -> Layout:
        """For those that are streamed as they fill their caches."""
        layout: Layout = {}
        rows = micro_batch_rows(config.train, self.tracer.world_of(config))
        for encoding in self.tracer.cached:
            key = resident_key(encoding.model)
            if key not in free or encoding.model in self._plans or not config.models[encoding.model].offload:
                continue
            spare = room - self.tracer.caching_peak(config, encoding, rows)
            for count in blocks_that_fit(self.tracer.streamed_while_caching(config, encoding), spare).values():
                if self.tracer.caching_peak(with_layout(config, {key: count}), encoding, rows) <= room:
                    layout[key] = count
        return layout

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
            f"{size(room_for_tensors(device_bytes))} of tensors.\n{advice}\n{_SEE_THE_OFFERS}\n"
            "To try it anyway, set train.micro_batch_size=1."
        )


@contextmanager
def open_planner(config: Config, devices: int, nodes: int, workload: Workload) -> Iterator[Planner]:
    """Points `config` at stand-ins for its models' files and its images."""
    config.sample.steps = min(config.sample.steps, _TRACED_SAMPLE_STEPS)
    config.data.conditioning_path = config.data.conditioning_column = None  # the images are generated ones
    config.data.rejected_path = config.data.rejected_column = None
    if config.data.has_masks and config.data.random_masks is None:  # or inpainting would now draw them
        config.data.random_masks = 0.0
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
