"""Negative prompts, true CFG and clip skip in samples, against the stock pipelines."""

import functools

import pytest
import torch

from tests.support import families, loras, reference, tiny
from tests.support.on_host import PlainModels
from tests.support.ranks import config_of
from tests.support.stock import allow_clip_skip
from trainer.errors import InputError
from trainer.families.base import open_pipeline

PROMPTS, NEGATIVE = ["big red owl", "cat"], "red dog"


@pytest.fixture(scope="module")
def stock_of(tmp_path_factory):
    @functools.cache
    def make(name):
        torch.manual_seed(0)
        (pipe := families.FAMILIES[name][0]()).save_pretrained(folder := tmp_path_factory.mktemp(name))
        return folder, reference.load(folder, kind=type(pipe))

    return make


def opened(name, folder, *settings):
    t5 = [f"pipeline.t5_tokens={families.T5_TOKENS}"] * (name in ("sd3", "flux"))
    shared = f"pipeline={name}", f"pipeline.path={folder}", f"data.resolution={tiny.SIDE}", "sample.steps=3"
    return open_pipeline(config_of("+experiment=sd_unet_te", *shared, *t5, "sample.guidance=4", *settings))


def draw(pipe, **options):
    options |= {"max_sequence_length": families.T5_TOKENS} if hasattr(pipe, "transformer") else {}
    options |= {"height": tiny.SIDE, "width": tiny.SIDE, "num_inference_steps": 3, "guidance_scale": 4.0}
    seeded = [(prompt, torch.Generator().manual_seed(seed)) for seed, prompt in enumerate(PROMPTS)]
    return torch.cat([pipe(prompt, generator=own, output_type="pt", **options).images for prompt, own in seeded])


@pytest.mark.parametrize(
    ("name", "setting", "option", "negative"),
    [
        ("sd15", "pipeline.clip_skip=2", {"clip_skip": 1}, NEGATIVE),
        ("sdxl", "pipeline.clip_skip=1", {"clip_skip": -1}, NEGATIVE),
        ("sdxl", "pipeline.clip_skip=1", {"clip_skip": -1}, None),
        ("sd3", "pipeline.clip_skip=1", {"clip_skip": -1}, NEGATIVE),
        ("flux", "sample.true_cfg=3", {"true_cfg_scale": 3.0}, NEGATIVE),
    ],
)
@torch.no_grad()
def test_samples_equal_the_stock_pipelines(name, setting, option, negative, stock_of, tmp_path):
    folder, pipe = stock_of(name)
    pipeline = opened(name, folder, setting, f"sample.negative_prompt={negative or 'null'}")
    made = (pipeline.generate(PlainModels(pipe), PROMPTS, [0, 1]) / 2 + 0.5).clamp(0, 1)
    pipe = allow_clip_skip(pipe) if name == "sd15" else pipe
    gap = (made - draw(pipe, negative_prompt=negative, **option)).abs().max()
    assert gap < 1e-4
    for other in ({"negative_prompt": negative}, {"negative_prompt": "owl", **option}):
        assert (made - draw(pipe, **other)).abs().max() > 10 * gap + 1e-5
    assert ("usual layer" in "".join(pipeline.warnings())) == (name in ("sdxl", "sd3"))
    if "clip_skip" in option:
        assert f"pipe(prompt, clip_skip={option['clip_skip']})" in pipeline.how_to_load(tmp_path)


def test_the_lines_that_load_an_export_give_a_pipeline_that_takes_clip_skip(stock_of, tmp_path):
    folder, stock = stock_of("sd15")
    exec(opened("sd15", folder, "pipeline.clip_skip=2").how_to_load(tmp_path), made := {})
    assert torch.equal(draw(made["pipe"], clip_skip=1), draw(allow_clip_skip(stock), clip_skip=1))


@pytest.mark.parametrize("start", ["lora", f"lora/{loras.KOHYA}"])
def test_a_lora_that_was_trained_under_clip_skip_asks_for_it(start, stock_of, tmp_path):
    base = "sd15", stock_of("sd15")[0], "roles.denoiser=lora"
    first = opened(*base, "pipeline.clip_skip=2")
    loras.write(first, loras.start_weights(first), tmp_path / "lora")
    again = *base, f"models.unet.path={tmp_path / start}"
    [warning] = opened(*again).warnings()
    assert "add pipeline.clip_skip=2" in warning
    assert not opened(*again, "pipeline.clip_skip=2").warnings()


@pytest.mark.parametrize(("name", "setting"), [("sd15", "sample.guidance=1"), ("flux", "sample.true_cfg=1")])
def test_a_negative_prompt_without_guidance_gets_a_warning(name, setting, stock_of):
    [warning] = opened(name, stock_of(name)[0], setting, "sample.negative_prompt=dog").warnings()
    assert "sample.negative_prompt has no effect" in warning


@pytest.mark.parametrize(
    ("name", "setting", "reason"),
    [("flux", "pipeline.clip_skip=2", "no hidden layer"), ("sd3", "pipeline.new_tokens=[<a>]", "cannot load new")],
)
def test_a_family_refuses_what_its_stock_pipeline_lacks(name, setting, reason, stock_of):
    with pytest.raises(InputError, match=reason):
        opened(name, stock_of(name)[0], setting)
