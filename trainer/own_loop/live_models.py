"""Shards modules that the user has built and loaded, in place."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from trainer.distributed.world import World
from trainer.errors import InputError, RunError, some_of, suggest
from trainer.own_loop.ranks import agree
from trainer.patching import replaced
from trainer.settings import FsdpConfig, ModelSharding
from trainer.sharding.composite import Composite
from trainer.sharding.fsdp2 import Fsdp2Engine
from trainer.sharding.meta_device import move_to_meta
from trainer.sharding.modules import Traits
from trainer.sharding.plan import ModelPlan, plan_model, shard_count
from trainer.sharding.precision import TORCH_DTYPES, Dtypes
from trainer.sharding.whole_batch import is_batch_norm

_USUAL_METHODS = ("encode", "decode", "encode_image", "encode_text", "get_image_features", "get_text_features")
_DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}


def check_models(models: Any) -> None:
    if not (isinstance(models, Mapping) and models and all(isinstance(each, nn.Module) for each in models.values())):
        raise InputError('trainer.shard takes modules by name, as in trainer.shard({"model": model}).')
    owners: dict[torch.Tensor, str] = {}
    for name, model in models.items():
        if any("_trainer_entry" in vars(module) for module in model.modules()):
            raise InputError(f"{name} is sharded already. Give all models to one call of trainer.shard.")
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(model, "_orig_mod"):
            raise InputError(f"{name} is wrapped by DDP or torch.compile. Give the module itself, and compile=True.")
        if isinstance(model, nn.ModuleList | nn.ModuleDict):
            raise InputError(f"{name} is a {type(model).__name__}. Give each of its modules a name of its own.")
        for path, parameter in model.named_parameters():
            if owners.setdefault(parameter, name) != name:
                raise InputError(f"{name}.{path} is also in {owners[parameter]}. Give one module that holds both.")
            if parameter.device.type in ("meta", "xla") or isinstance(parameter, DTensor):
                raise InputError(f"{name}.{path} must be whole, with its values on the CPU or a GPU.")
            if parameter.is_floating_point() and parameter.dtype not in _DTYPE_NAMES:
                raise InputError(f"{name}.{path} is {parameter.dtype}. Use float32, bfloat16 or float16.")
    if not any(parameter.requires_grad for parameter in owners):
        raise InputError("No parameter requires a gradient. Freeze what you will unfreeze after trainer.shard.")


class _LiveWeights:
    """Keeps a model's values while the engine gives it new parameters."""

    def __init__(self, model: nn.Module) -> None:
        self._values = {name: torch.atleast_1d(parameter.detach()) for name, parameter in model.named_parameters()}

    def read(self, name: str, rows: slice | None = None) -> torch.Tensor:
        return self._values[name][rows or slice(None)]

    def load_buffers(self, model: nn.Module) -> None:
        """They have stayed in the model."""

    def release(self) -> None:
        self._values = {}


def shard_models(
    models: Mapping[str, nn.Module],
    world: World,
    options: Mapping[str, ModelSharding],
    *,
    precision: str,
    group_size: int | None,
    methods: Mapping[str, Collection[str]],
    written: Mapping[str, Collection[str]],
) -> Fsdp2Engine:
    """The models are not changed unless all can be sharded."""
    engine = Fsdp2Engine(world, FsdpConfig())
    plans = {}
    for name, model in models.items():
        mode, dtypes = _mode_and_dtypes(model, precision)
        usual = [each for each in _USUAL_METHODS if inspect.ismethod(getattr(model, each, None))]
        shards = shard_count(options[name].sharding, world.dims.device_count, group_size or world.local_size)
        plan = plan_model(
            name,
            model,
            replace(options[name], mode=mode),
            Traits(methods=tuple(dict.fromkeys([*methods.get(name, ()), *usual]))),
            dtypes,
            shards,
            engine.config.small_params,
            found_state=_known_state(name, model, written.get(name, ())),
        )
        if mode == "lora" or dtypes.storage != "fp32":  # where frozen weights are stored in half precision
            exact = [own for own, p in model.named_parameters() if p.dtype == torch.float32 and not p.requires_grad]
            plan = replace(plan, uncast=(*plan.uncast, *exact))
        plans[name] = engine.adapt(replace(plan, device_type=world.device.type, autocast=dtypes.compute != "fp32"))
    _check_recomputation(plans, options)
    root = Composite(dict(models), [name for name, plan in plans.items() if plan.trained], engine.runtime)

    _start_alike(root, world)
    weights = {name: _LiveWeights(model) for name, model in models.items()}
    move_to_meta(root)
    engine.shard(root, plans, weights)
    for name, model in models.items():
        _adapt_methods(model, plans[name], world)
    return engine


def _mode_and_dtypes(model: nn.Module, precision: str) -> tuple[str, Dtypes]:
    """Trained weights get fp32 masters. Frozen ones stay as they are, since the loop may average into them."""
    parameters = [parameter for parameter in model.parameters() if parameter.is_floating_point()]
    frozen = {_DTYPE_NAMES[parameter.dtype] for parameter in parameters if not parameter.requires_grad}
    half = min(frozen - {"fp32"}, default=None)
    compute = half if half and precision == "fp32" else precision
    if any(parameter.requires_grad for parameter in parameters):
        return "lora" if half else "train", Dtypes(compute, storage="fp32", reduce="fp32")
    return "frozen", Dtypes(compute, storage=half or "fp32", reduce="fp32")


def _known_state(name: str, model: nn.Module, written: Collection[str]) -> list[str]:
    """The loop may put a frozen model into training mode, so its BatchNorm may change too."""
    modules = dict(model.named_modules())
    for entry in written:
        path, _, leaf = entry.rpartition(".")
        if not hasattr(modules.get(path), leaf):
            raise InputError(f"written: {name} has no '{entry}'. {suggest(entry, model.state_dict())}")
    return [*written, *(own for own, _ in model.named_buffers() if is_batch_norm(modules[own.rpartition(".")[0]]))]


def _check_recomputation(plans: Mapping[str, ModelPlan], options: Mapping[str, ModelSharding]) -> None:
    """One value for all models passes over those that have no blocks."""
    asked = [name for name in plans if options[name].recomputes]
    without_blocks = [name for name in asked if not plans[name].recomputed]
    if without_blocks and (len(asked) < len(plans) or without_blocks == asked):
        raise InputError(
            f"activation_checkpointing: {without_blocks[0]} has no repeated blocks. Name some in wrap_classes."
        )


@torch.no_grad()
def _start_alike(root: nn.Module, world: World) -> None:
    """Gives all ranks the values of rank 0, as DDP does."""
    if world.size == 1:
        return
    tensors: dict[str, torch.Tensor] = dict(root.named_parameters()) | dict(root.named_buffers())
    forms = {(name, tensor.shape, tensor.dtype, tensor.requires_grad) for name, tensor in tensors.items()}
    if odd := sorted({name for own in world.gather(forms) for name, *_ in own ^ forms}):
        raise InputError(f"The ranks have built different models: they differ in {some_of(odd)}.")
    for _, tensor in sorted(tensors.items()):
        on_device = tensor.detach().to(world.device).contiguous()
        dist.broadcast(on_device.view(-1).view(torch.uint8), 0)  # NCCL and gloo each lack some dtypes
        tensor.copy_(on_device)


def _adapt_methods(model: nn.Module, plan: ModelPlan, world: World) -> None:
    def refuse(*_: Any) -> NoReturn:
        raise RunError(f"{plan.name} is sharded, and cannot be copied. Copy it first, and give trainer.shard both.")

    vars(model)["__deepcopy__"] = refuse
    vars(model)["load_state_dict"] = functools.partial(_load_state_dict, model.load_state_dict, plan, world)
    if hasattr(model, "save_pretrained"):
        vars(model)["save_pretrained"] = _taking_state_dict(model, plan, world)


def _load_state_dict(
    load: Callable[..., Any], plan: ModelPlan, world: World, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any
) -> Any:
    """Also takes what `Sharded.state_dict` has returned, which is empty but on the main rank."""
    agree(world, f"loads a state dict into {plan.name}")
    if not all(world.gather(bool(state_dict))):
        state_dict = world.from_main(lambda: state_dict)
    scalars = {name: torch.atleast_1d(state_dict[name]) for name in plan.scalars if name in state_dict}
    return load({**state_dict, **scalars} if scalars else state_dict, *args, **kwargs)


def _taking_state_dict(model: Any, plan: ModelPlan, world: World) -> Callable[..., Any]:
    """diffusers' `save_pretrained` passes over that argument in silence."""
    save = model.save_pretrained

    @functools.wraps(save)
    def save_pretrained(*args: Any, state_dict: Mapping[str, Any] | None = None, **kwargs: Any) -> Any:
        if state_dict is None and plan.wrapped:
            raise RunError(
                f'{plan.name} holds only shards. Call sharded.state_dict("{plan.name}") on every rank, and give the '
                "result to this model's own save_pretrained as state_dict."
            )
        if state_dict is None:
            return save(*args, **kwargs)
        if not (state_dict or world.is_main):
            return None
        with replaced(model, "state_dict", lambda *_, **__: dict(state_dict)):
            return save(*args, **kwargs)

    return save_pretrained
