"""Builds a module without its weights: parameters on the meta device, and everything else real."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from trainer.errors import InputError
from trainer.sharding.modules import own_attributes, replace_parameters, tensors_of
from trainer.torch_internals import tree_map_only

_keeps_values: ContextVar[bool] = ContextVar("keeps_values", default=False)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@contextmanager
def _keeping_values(keeps: bool) -> Iterator[None]:
    """Overrules every `parameters_on_meta`, around this block or inside it: one spec may build another."""
    token = _keeps_values.set(keeps)
    try:
        yield
    finally:
        _keeps_values.reset(token)


def _on_meta(parameter: nn.Parameter) -> nn.Parameter:
    empty = nn.Parameter(torch.empty(parameter.shape, dtype=parameter.dtype, device="meta"), parameter.requires_grad)
    vars(empty).update(vars(parameter))
    if issubclass(type(parameter), nn.Parameter):
        empty.__class__ = type(parameter)
    return empty


@contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Unlike `torch.device("meta")`, keeps buffers real: position ids and rotary tables are in no weight file."""
    stand_ins = WeakIdKeyDictionary()  # a parameter that is registered twice is tied
    awaiting_values: set[tuple[nn.Module, str]] = set()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
        if _keeps_values.get() or type(parameter) is not nn.Parameter:
            return None
        if parameter.is_meta:
            if torch.get_default_device().type == "meta":
                awaiting_values.add((module, name))
            return None
        if (module, name) in awaiting_values:  # as in `from_pretrained`, which then ties weights by their values
            raise RuntimeError("This constructor loads its own weights, and cannot run on the meta device.")
        if parameter not in stand_ins:
            stand_ins[parameter] = _on_meta(parameter)
        return stand_ins[parameter]

    handle = register_module_parameter_registration_hook(to_meta)  # type: ignore[arg-type]
    try:
        yield
    finally:
        handle.remove()


def build_without_weights(construct: Callable[[], nn.Module]) -> nn.Module:
    """A constructor that needs the values of its parameters gets them, and they are dropped afterwards.

    The seed is fixed, so that a random tensor that no file holds is the same on every rank.
    """
    if (model := _try_on_meta(construct)) is None:
        with seeded(0), _keeping_values(True):
            model = construct()
    move_to_meta(model)
    return model


def move_to_meta(model: nn.Module) -> None:
    """Gives it new parameters, without values. Refuses those that sharding would change."""
    _check_parameters(model)
    _unlink_attributes(model)
    replace_parameters(model, {p: _on_meta(p) for p in model.parameters() if not p.is_meta})
    for parameter in model.parameters():
        if not parameter.ndim:  # FSDP shards rows, and a scalar has none
            parameter.data = parameter.data.reshape(1)


def _try_on_meta(construct: Callable[[], nn.Module]) -> nn.Module | None:
    try:
        with seeded(0), _keeping_values(False), parameters_on_meta(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*non-meta parameter")  # from `load_state_dict`
            model = construct()
    except Exception:  # reading a meta tensor fails in many ways, and a real fault comes again in the real build
        return None
    attributes = tensors_of([own_attributes(module) for module in model.modules()])
    computed = [tensor for tensor in (*model.buffers(), *attributes) if not isinstance(tensor, nn.Parameter)]
    return None if any(type(tensor) is torch.Tensor and tensor.is_meta for tensor in computed) else model


def _check_parameters(model: nn.Module) -> None:
    for name, parameter in (*model.named_parameters(), *model.named_buffers()):
        where, kind = f"{type(model).__name__}: {name}", type(parameter)
        if is_lazy(parameter):
            raise InputError(
                f"{where} belongs to a lazy module, and has no shape yet. Give that module its sizes, or call "
                "the model once first, as a function that _target_ names can."
            )
        if parameter.is_complex() and parameter.requires_grad:
            raise InputError(f"{where} is complex. Keep it as pairs of reals, and use torch.view_as_complex on it.")
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            raise InputError(
                f"{where} has a gradient hook, which would be lost in sharding. Change the gradient in forward, as "
                "torch.where(mask, weight, weight.detach()) does, or freeze the parameter."
            )
        if issubclass(kind, nn.Parameter) and kind.__torch_function__ is not nn.Parameter.__torch_function__:
            raise InputError(
                f"{where} is a {kind.__name__}, whose __torch_function__ would be lost in sharding. Use a plain "
                "nn.Parameter, and torch.nn.utils.parametrize to change how it computes."
            )


def _unlink_attributes(model: nn.Module) -> None:
    """Sharding replaces the parameters, so an attribute that is a view of one would go stale without a word."""
    attributes = [
        (path, module, name)
        for path, module in model.named_modules()
        for name, value in own_attributes(module).items()
        if tensors_of(value)
    ]
    storages = [parameter.untyped_storage() for parameter in model.parameters()] if attributes else []
    for path, module, name in attributes:
        where = f"{type(model).__name__}: {f'{path}.{name}'.lstrip('.')}"

        def unlinked(tensor: torch.Tensor, where: str = where) -> torch.Tensor:
            if type(tensor) is not torch.Tensor and not isinstance(tensor, nn.Parameter):
                return tensor
            if not tensor.is_sparse and any(tensor.untyped_storage() is storage for storage in storages):
                return _unusable(tensor, where)
            return tensor.detach() if tensor.grad_fn else tensor

        value = vars(module)[name]
        if any(unlinked(tensor) is not tensor for tensor in tensors_of(value)):
            vars(module)[name] = tree_map_only(torch.Tensor, unlinked, value)


def _unusable(tensor: torch.Tensor, where: str) -> torch.Tensor:
    """Many such attributes are never read, so only computing with one is an error."""

    class Unusable(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function.__name__ == "__get__":
                return super().__torch_function__(function, types, args, kwargs)
            raise InputError(
                f"{where} is a plain attribute that holds a parameter or a view of one, and sharding replaces the "
                "parameters. Read the parameter from its module in forward, or use an nn.ParameterList."
            )

    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta").as_subclass(Unusable)
