"""Each kind of adapter in ComfyUI: its file, under ComfyUI's key map and formulas, gives what PEFT merges."""

import diffusers
import pytest
import torch
from safetensors.torch import load_file

from tests.support import comfyui, language_families, loras, reference
from tests.support.loras import KOHYA
from tests.support.marks import wide, wide_but
from tests.support.ranks import config_of
from tests.tasks.test_denoiser_jobs import folder_of  # noqa: F401 (a fixture)
from trainer.export.kohya import kohya_tensors
from trainer.families.base import open_pipeline
from trainer.planning.planner import use_skeletons

KINDS = ("lora", "dora", "lokr", "loha")
FAMILIES = ["sd15", "sdxl", "sd3", "flux", "flux2_klein", "qwen_image", "z_image"]


def config_with(family, /, *settings, **lora):
    denoiser = "unet" if family.startswith(("sd1", "sd2", "sdxl")) else "transformer"
    own = [f"models.{denoiser}.lora.{key}={value}" for key, value in lora.items()]
    roles = "roles.denoiser=lora", "roles.text_encoders=frozen"
    return denoiser, config_of("+experiment=sd_unet_te", f"pipeline={family}", *roles, *settings, *own)


@pytest.mark.parametrize("family", wide_but(["sd15", "flux", "flux2_klein"], FAMILIES))
@pytest.mark.parametrize("kind", KINDS)
def test_every_layer_gets_the_trained_change_and_is_read_back(kind, family, folder_of, tmp_path):  # noqa: F811
    path = f"pipeline.path={folder_of(family)}"
    name, config = config_with(family, path, kind=kind, rank=2, alpha=6, targets="*")
    pipeline = open_pipeline(config)
    spec, trained = pipeline.specs[name], loras.random_changes(pipeline)
    model = type(spec.plain).from_pretrained(folder_of(family) / name)
    merged = loras.merged_by_peft(model, reference.peft_config(kind, spec.sizes, 2, 6), trained[name])
    file = loras.write(pipeline, trained, tmp_path / "export") / KOHYA

    denoiser = comfyui.Denoiser(model)
    weights, wanted = denoiser.weights(model.state_dict()), denoiser.weights(merged)
    assert not any(torch.allclose(weights[key], wanted[key], atol=1e-3) for key in wanted)
    denoiser.load(weights, load_file(file))
    torch.testing.assert_close(weights, wanted, atol=2e-5, rtol=2e-5)

    if kind == "dora":
        pipe = (
            language_families.FAMILIES[family].load(folder_of(family))
            if family in language_families.FAMILIES
            else reference.load(folder_of(family), kind=getattr(diffusers, pipeline.stock_class))
        )
        pipe.load_lora_weights(file.parent, weight_name=loras.DIFFUSERS)
        torch.testing.assert_close(loras.merged(getattr(pipe, name)), merged, atol=2e-5, rtol=2e-5)

    for start in (file, file.parent):  # the folder has it in the form of diffusers or PEFT
        again = open_pipeline(config_with(family, path, path=start)[1])
        assert again.specs[name].kind == kind
        found = loras.merged_by_peft(model, again.specs[name].peft_config(), loras.start_weights(again)[name])
        torch.testing.assert_close(found, merged, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize(
    ("family", "kind", "targets"),
    [
        ("flux2_klein", "lokr", "*"),
        *[wide(family, kind, "*") for family in [*FAMILIES, "sd21", "wan"] for kind in KINDS],
        *[wide("flux", kind, "attn.*") for kind in KINDS],  # which has a naming of its own
    ],
)
def test_the_names_and_shapes_at_the_real_architecture(family, kind, targets, tmp_path):
    name, config = config_with(family, kind=kind, targets=f"'{targets}'")
    use_skeletons(config.pipeline, config.models.values(), tmp_path)
    pipeline = open_pipeline(config, with_weights=False)
    spec = pipeline.specs[name]
    spec.base_weight = lambda layer: spec.plain.get_submodule(layer).weight  # there are no files
    trained = {key: tensor for key, tensor in spec.build_empty().named_parameters() if tensor.requires_grad}
    denoiser = comfyui.Denoiser(spec.plain)
    with torch.no_grad():
        weights = denoiser.weights(spec.plain.state_dict())
        reached = denoiser.load(weights, kohya_tensors(pipeline, {name: trained}, {name: spec}))
    assert sum(reached.values()) == sum(len(spec.plain.get_submodule(path).weight) for path in spec.sizes)
    assert targets != "*" or reached == {key: len(weight) for key, weight in weights.items()}
