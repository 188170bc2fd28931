"""Turns a name from a registry into a tiny saved model that has trained in plain PyTorch."""

import copy
import dataclasses
import functools
import inspect
import math
import pkgutil
import re

import diffusers
import torch
import transformers

from tests.support.together import TOLERANCES, Entrant, per_sample_loss, state_loader, stock_loader
from tests.zoo import inputs
from tests.zoo.registry import DIFFUSERS_FOLDERS, torchvision_families
from tests.zoo.shrink import IMAGE_SIDE, SIZES, shrunk

MOST_PARAMETERS = 30_000_000
_STEP_LENGTHS = (0.02, 0.0005)
_SMALL_NAME = re.compile(r"test_|zepto|atto|femto|pico|nano|tiny|_ti_|xxs|small|_t$|_s$|0_?[25]|b0|18|400mf")
_IMAGE_MODEL_ARGUMENTS = ({"img_size": IMAGE_SIDE, "depth": 2}, {"img_size": IMAGE_SIDE}, {})


class PassedOver(Exception):
    """The shrinker and the input maker could not get it to train in plain PyTorch."""


def specimen(kind, name, folder):
    builders = _of_diffusers if kind in DIFFUSERS_FOLDERS else _of_transformers
    reason = "it has no default settings"
    for build in (_of_image_library if kind in ("timm", "torchvision") else builders)(kind, name):
        try:
            torch.manual_seed(0)
            return build(re.sub(r"\W", "_", name.lower()), folder / name)
        except Exception as error:  # whatever a wrong guess leads to
            reason = f"{error}" if isinstance(error, PassedOver) else f"{type(error).__name__}: {error}"
            reason = reason.strip().partition("\n")[0][:110]
    raise PassedOver(reason)


def _count(build):
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in build().parameters())


def _tiny(build):
    if (count := _count(build)) > MOST_PARAMETERS:
        raise PassedOver(f"it still has {count:,} parameters")
    model = build()
    # At its usual start, a deep stack of BatchNorm and ReLU has exploding gradients, and no two runs of it agree.
    for module in model.modules():
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm) and module.affine:
            torch.nn.init.constant_(module.weight, 0.25)
            torch.nn.init.constant_(module.bias, 1.0)
    return model


def _fitting_inputs(model, guesses):
    errors = []
    for guess in guesses:
        try:
            with torch.no_grad():
                first, second = (per_sample_loss(model.train(), guess, guess.rows) for _ in range(2))
        except Exception as error:
            errors.append(error)
            continue
        if not first.isfinite().all() or not torch.allclose(first, second, rtol=1e-6):
            raise PassedOver("its output is random, or not finite")
        return guess
    raise errors[0]


def _rounded_otherwise(given):
    """The same samples in reverse order, with their last bit changed."""
    rows = {key: value.flip(0) for key, value in given.rows.items()}
    nudged = {key: value.nextafter(2 * value) for key, value in rows.items() if key == "_" or "values" in key}
    return dataclasses.replace(given, rows=rows | nudged)


def _trained(name, settings, model, given, load):
    """Some deep nets amplify rounding errors until plain PyTorch disagrees with itself. They get shorter steps, and
    where that is not enough, up to 20 times the usual tolerance."""
    for step_length in _STEP_LENGTHS:
        entrant = Entrant(name, settings, copy.deepcopy(model), given, load, step_length)
        if not all(map(math.isfinite, entrant.losses)):
            raise PassedOver("its loss is not finite")
        twin = Entrant(name, settings, copy.deepcopy(model), _rounded_otherwise(given), load, lr=entrant.lr)
        own_gaps = entrant.loss_gap(twin.losses), entrant.weight_gap(twin.model)
        entrant.tolerances = tuple(
            min(max(usual, 5 * gap), 20 * usual) for usual, gap in zip(TOLERANCES, own_gaps, strict=True)
        )
        if entrant.tolerances == TOLERANCES:
            break
    if any(gap > tolerance for gap, tolerance in zip(own_gaps, entrant.tolerances, strict=True)):
        raise PassedOver(f"two plain runs that only round differently disagree by {own_gaps[1]:.0%} of their update")
    return entrant


def _saved_pretrained(build, guess, name, path):
    model = _tiny(build)
    fitting = _fitting_inputs(model, guess(model))
    with torch.no_grad():  # a layer that starts at zero would keep the gradient from all before it
        for parameter in model.parameters():
            if parameter.requires_grad and not parameter.any():
                parameter.normal_(std=0.02)
    model.save_pretrained(path)
    load = stock_loader(type(model))
    loaded = load(path)
    for key, parameter in model.named_parameters():  # `from_pretrained` thaws tables that their class has fixed
        loaded.get_parameter(key).requires_grad_(parameter.requires_grad)
    return _trained(name, {"path": path}, loaded, fitting, load)


def _of_transformers(kind, name):
    model_class = getattr(transformers, name)

    def build(size, derive):
        defaults = model_class.config_class().to_dict()
        changes = shrunk(defaults, size)
        # Either the config derives the other settings anew, or they stay as they were.
        return model_class(model_class.config_class(**copy.deepcopy(changes if derive else defaults | changes)))

    guess = functools.partial(inputs.for_transformers, kind=kind)
    for size in SIZES:
        for derive in (False, True):
            yield functools.partial(_saved_pretrained, functools.partial(build, size, derive), guess)


def _of_diffusers(kind, name):
    model_class = getattr(diffusers.models, name)  # imported now, or its module's constants would be on meta

    def build(size, keep):
        defaults = {key: option.default for key, option in inspect.signature(model_class).parameters.items()}
        return model_class(**shrunk(defaults, size, keep))

    guess = functools.partial(inputs.for_diffusers, kind=kind)
    channels = "^(in|out|latent)_channels"
    # Rotary tables tie the width of a head to other settings.
    for size, keep in (
        (SIZES[0], channels),
        (SIZES[0]._replace(heads=2), f"{channels}|head_dim"),
        (SIZES[2], channels),
    ):
        yield functools.partial(_saved_pretrained, functools.partial(build, size, keep), guess)


def _saved_state(target, arguments, name, path):
    build = functools.partial(pkgutil.resolve_name(target), **arguments)
    model = _tiny(build)
    fitting = _fitting_inputs(model, inputs.for_images(model))
    path.mkdir(parents=True, exist_ok=True)
    torch.save(model.state_dict(), file := path / "weights.pth")
    return _trained(name, {"_target_": target, "args": arguments, "path": file}, model, fitting, state_loader(build))


def _of_image_library(kind, family):
    """These have no config to shrink, so the family's smallest members are tried."""
    if kind == "timm":
        import timm

        members, target, key, options = (
            timm.list_models(module=family),
            "timm.create_model",
            "model_name",
            _IMAGE_MODEL_ARGUMENTS,
        )
    else:
        members, target, key, options = torchvision_families()[family], "torchvision.models.get_model", "name", ({},)
    likely = sorted(members, key=lambda member: not _SMALL_NAME.search(member))[:4]
    create = pkgutil.resolve_name(target)

    def size(member):
        try:
            return _count(functools.partial(create, member))
        except Exception:
            return math.inf

    for member in sorted(likely, key=size)[:1]:
        for extra in options:
            yield functools.partial(_saved_state, target, {key: member, "num_classes": 10, **extra})
