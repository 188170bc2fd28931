"""Wrap policies, on seeded random module trees and on real models."""

import random

import pytest
from torch import nn

from tests.support import tiny
from trainer.errors import InputError
from trainer.families.stable_diffusion import UNET_TRAITS
from trainer.models.settings import ModelConfig
from trainer.settings import WrapConfig
from trainer.sharding.modules import Traits
from trainer.sharding.plan import plan_model
from trainer.sharding.precision import Dtypes

pytestmark = pytest.mark.smoke  # the whole file takes a second or two


def plan(model, traits=None, unit_limit=0, **wrap):
    return plan_model(
        "m",
        model,
        ModelConfig(wrap=WrapConfig(**{"policy": "layer"} | wrap), activation_checkpointing=False),
        traits or Traits(),
        Dtypes(*["fp32"] * 3),
        2,
        unit_limit=unit_limit,
    )


def random_tree(rng, depth=3):
    if not depth or rng.random() < 0.2:
        return rng.choice([nn.Linear(4, 4), nn.Linear(4, 4), nn.MultiheadAttention(4, 2), nn.ReLU()])
    children = [random_tree(rng, depth - 1) for _ in range(rng.randint(1, 3))]
    return rng.choice([nn.Sequential(*children), nn.ModuleList(children)])


@pytest.mark.parametrize("seed", range(40))
def test_each_parameter_is_in_one_unit_that_holds_all_its_uses(seed):
    rng = random.Random(seed)
    model = nn.Sequential(random_tree(rng), nn.Linear(4, 4), random_tree(rng), nn.Linear(4, 4))
    first, second = rng.sample([module for module in model.modules() if type(module) is nn.Linear], 2)
    second.weight = first.weight
    least = rng.choice([1, 16, 30, 90])
    for made in (
        plan(model, policy="size", min_params=least),
        plan(model, classes=["Linear"]),
        plan(model, policy="whole"),
    ):
        paths = [unit.path for unit in made.units]
        owners = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            owner = next(path for path in paths if not path or name.startswith(f"{path}."))
            assert owners.setdefault(parameter, owner) == owner
        for unit in made.units:
            assert unit.parameters == sum(p.numel() for p, owner in owners.items() if owner == unit.path)
            assert not isinstance(model.get_submodule(unit.path), nn.ModuleList)
            assert not unit.path.endswith("out_proj")
            assert made.policy != "size" or not unit.path or unit.parameters >= least


def test_layer_policy_takes_the_models_own_blocks():
    unet = tiny.tiny_unet()
    wanted = {path for path, module in unet.named_modules() if type(module).__name__ in UNET_TRAITS.block_classes}
    assert {unit.path for unit in plan(unet, UNET_TRAITS).units} == wanted | {""}


def test_stages_within_the_limit_are_one_unit():
    unet = tiny.tiny_unet()
    blocks = plan(unet, UNET_TRAITS).units
    stages = [f"{side}_blocks.{at}" for side in ("down", "up") for at in range(2)] + ["mid_block"]
    sizes = {path: sum(p.numel() for p in unet.get_submodule(path).parameters()) for path in stages}
    for limit in sizes.values():
        units = {unit.path: unit.parameters for unit in plan(unet, UNET_TRAITS, limit).units}
        merged = {path: size for path, size in sizes.items() if size <= limit}
        assert merged.items() <= units.items()
        assert units.keys() - merged == {unit.path for unit in blocks if not unit.path.startswith(tuple(merged))}
    named = {"classes": ["ResnetBlock2D"]}
    assert plan(unet, UNET_TRAITS, 10**9, **named).units == plan(unet, UNET_TRAITS, **named).units


def test_unknown_class_lists_the_real_ones():
    with pytest.raises(InputError, match=r"ResnetBlock2d.*Did you mean 'ResnetBlock2D'.*Transformer2DModel"):
        plan(tiny.tiny_unet(), classes=["ResnetBlock2d"])
