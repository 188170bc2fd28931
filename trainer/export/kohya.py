"""`lora_kohya.safetensors`: the LoRAs of a denoiser and its text encoders, for ComfyUI and the web UIs."""

import re
from collections.abc import Iterator, Mapping

import torch

from trainer.families.base import Adapters
from trainer.families.diffusers_folder import DiffusersFolder
from trainer.models.lora import LoraSpec, is_plain_lora
from trainer.models.lora_files import LowRank
from trainer.models.lora_layers import adaptable_layers, weight_shape
from trainer.models.lora_names import KohyaNaming, spelled, swaps_halves, text_encoder_path, text_encoder_prefix
from trainer.runs.state import RunState

Named = Iterator[tuple[str, LowRank]]


def kohya_tensors(pipeline: DiffusersFolder, adapters: Adapters) -> dict[str, torch.Tensor]:
    """Empty if there is no such LoRA, or if one of them has more than this form can hold."""
    specs = pipeline.kohya_models()
    if not specs or not all(is_plain_lora(adapters[name]) for name in specs):
        return {}
    naming = _naming(pipeline)
    tensors: dict[str, torch.Tensor] = {}
    for name, spec in specs.items():
        layers = {path: spec.factors(adapters[name], path) for path in spec.sizes}
        is_denoiser = name == pipeline.denoiser
        named = _of_denoiser(spec, layers, naming) if is_denoiser else _of_text_encoder(pipeline, name, layers, naming)
        for stored, layer in named:
            if naming.has_alpha:
                own = {
                    "lora_down.weight": layer.down,
                    "lora_up.weight": layer.up,
                    "alpha": torch.tensor(float(layer.alpha)),
                }
            else:
                own = {"lora_A.weight": layer.down, "lora_B.weight": layer.with_alpha(layer.rank).up}
            tensors |= {f"{stored}.{ending}": tensor for ending, tensor in own.items()}
    return tensors


def _naming(pipeline: DiffusersFolder) -> KohyaNaming:
    naming = pipeline.naming()
    if all(re.fullmatch(naming.only_for, path) for spec in pipeline.kohya_models().values() for path in spec.sizes):
        return naming
    return KohyaNaming(version=naming.version, architecture=naming.architecture)


def _of_denoiser(spec: LoraSpec, layers: Mapping[str, LowRank], naming: KohyaNaming) -> Named:
    modules = adaptable_layers(spec.plain)
    originals = naming.originals(spec.plain, modules) if naming.writes_originals else {}
    for original, paths in originals.items():
        if not (present := [layers[path] for path in paths if path in layers]):
            continue
        layer = present[0]
        if len(paths) > 1:
            zeros = {path: _no_change(layer, weight_shape(modules[path])[0]) for path in paths}
            layer = LowRank.fuse([layers.get(path, zeros[path]) for path in paths])
        yield (
            spelled(naming.prefix, original),
            layer.with_halves_swapped() if swaps_halves(spec.plain, paths[0]) else layer,
        )
    renamed = {path for paths in originals.values() for path in paths}
    yield from ((spelled(naming.prefix, path), layer) for path, layer in layers.items() if path not in renamed)


def _no_change(like: LowRank, rows: int) -> LowRank:
    return LowRank(torch.zeros_like(like.down), torch.zeros(rows, like.rank), like.alpha)


def _of_text_encoder(pipeline: DiffusersFolder, name: str, layers: Mapping[str, LowRank], naming: KohyaNaming) -> Named:
    class_name, is_alone = pipeline.class_name(name), "text_encoder_2" not in pipeline.traits
    for own, layer in layers.items():
        path = text_encoder_path(class_name, own)
        yield spelled(text_encoder_prefix(name, class_name, path, naming, is_alone=is_alone), path), layer


def kohya_metadata(pipeline: DiffusersFolder, state: RunState) -> dict[str, str]:
    """What the UIs show about a LoRA. It names no local path, and holds nothing of the data but its size."""
    config, naming, specs = state.identity.config, _naming(pipeline), pipeline.kohya_models()
    denoiser, side = pipeline.denoiser, config.data.trained_resolutions[0]
    usual = specs.get(denoiser, next(iter(specs.values()))).usual
    rates = {
        "ss_unet_lr" if name == denoiser else "ss_text_encoder_lr": config.models[name].lr for name in reversed(specs)
    }
    fields = {
        "ss_network_module": "networks.lora",
        "ss_network_dim": usual.rank,
        "ss_network_alpha": float(usual.alpha if naming.has_alpha else usual.rank),
        "ss_base_model_version": naming.version,
        "ss_v2": naming.version == "sd_v2",
        "ss_sd_model_name": pipeline.path() if pipeline.path() in pipeline.hub_ids() else None,
        "ss_steps": state.progress.step,
        "ss_total_batch_size": config.train.batch_size,
        "ss_num_train_images": state.identity.data["samples"],
        "ss_resolution": (side, side),
        "ss_clip_skip": config.pipeline.clip_skip,
        "ss_seed": config.seed,
        **rates,
    }
    if naming.architecture:
        fields |= {
            "modelspec.sai_model_spec": "1.0.0",
            "modelspec.architecture": f"{naming.architecture}/lora",
            "modelspec.implementation": "diffusers",
            "modelspec.title": f"LoRA at step {state.progress.step}",
            "modelspec.resolution": f"{side}x{side}",
        }
    return pipeline.lora_metadata() | {key: str(value) for key, value in fields.items() if value is not None}
