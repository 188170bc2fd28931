"""LoRAs with random weights, exported and read again without a run."""

import copy
from types import SimpleNamespace

import torch
from peft import get_peft_model
from safetensors.torch import save_file

from trainer.export.kohya import kohya_files, kohya_metadata, kohya_tensors
from trainer.models.lora import LoraSpec

DIFFUSERS, KOHYA = "pytorch_lora_weights.safetensors", "lora_kohya.safetensors"


def lora_specs(pipeline):
    return {name: spec for name, spec in pipeline.specs.items() if isinstance(spec, LoraSpec)}


def start_weights(pipeline):
    return {name: dict(spec.added_weights(spec.build_empty())) for name, spec in lora_specs(pipeline).items()}


def random_weights(pipeline):
    generator = torch.Generator().manual_seed(0)
    return {
        name: {key: 0.2 * torch.randn(tensor.shape, generator=generator) for key, tensor in own.items()}
        for name, own in start_weights(pipeline).items()
    }


def random_changes(pipeline):
    """Of any kind. A DoRA's magnitudes stay above zero."""
    weights = random_weights(pipeline)
    return {
        name: {key: tensor.exp() if "magnitude" in key else 2 * tensor for key, tensor in own.items()}
        for name, own in weights.items()
    }


def merged_by_peft(model, config, adapter):
    """The weights of a copy of the model, once stock PEFT has merged these adapters into it."""
    adapted = get_peft_model(copy.deepcopy(model), config)
    assert not adapted.base_model.model.load_state_dict(adapter, strict=False).unexpected_keys
    return adapted.merge_and_unload().state_dict()


def merged(model):
    """By stock PEFT, under the base's names."""
    model = copy.deepcopy(model)
    for layer in [module for module in model.modules() if hasattr(module, "base_layer")]:
        layer.merge()
    state = {key.replace(".base_layer", ""): tensor for key, tensor in model.state_dict().items()}
    return {key: tensor for key, tensor in state.items() if not any(s in key for s in ("lora_", "lokr_", "hada_"))}


def write(pipeline, adapters, folder):
    folder.mkdir()
    pipeline.export_adapters(folder, adapters)
    identity = SimpleNamespace(config=pipeline.config, data={"samples": 1})
    state = SimpleNamespace(identity=identity, progress=SimpleNamespace(step=1))
    for file, specs in kohya_files(pipeline).items():
        save_file(kohya_tensors(pipeline, adapters, specs), folder / file, kohya_metadata(pipeline, state, specs))
    return folder


def changes(model):
    """What PEFT adds to the weight of each layer."""
    layers = {path: layer for path, layer in model.named_modules() if hasattr(layer, "lora_A")}
    found = {path: layer.get_delta_weight(*layer.lora_A).detach() for path, layer in layers.items()}
    return {path: change for path, change in found.items() if change.any()}


def changes_of(spec, adapter):
    model = spec.build_empty().to_empty(device="cpu")
    assert not model.load_state_dict(adapter, strict=False).unexpected_keys
    return changes(model)
