"""`lora_kohya.safetensors`: the LoRAs of a denoiser and its text encoders, for ComfyUI and the web UIs."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from trainer.families.base import Adapters
from trainer.families.diffusers_folder import DiffusersFolder
from trainer.models.lora import LoraSpec, has_only_adapters
from trainer.models.lora_files import HAS_SCALED_NORMS, KOHYA_FILE
from trainer.models.lora_kinds import MAGNITUDE, SCALED_NORM, Adapter, fuse, row_norms
from trainer.models.lora_layers import adaptable_layers, weight_shape
from trainer.models.lora_names import KohyaNaming, spelled, swaps_halves, text_encoder_path, text_encoder_prefix
from trainer.runs.state import RunState

Named = Iterator[tuple[str, Adapter]]
Specs = Mapping[str, LoraSpec]
NEVER_ROUNDED = (".alpha", ".dora_scale")
_ENDINGS = {"lora_A": "lora_down.weight", "lora_B": "lora_up.weight", SCALED_NORM: "dora_scale"}


def kohya_files(pipeline: DiffusersFolder) -> dict[str, Specs]:
    """The models of each file. There is one file for each expert."""
    files: dict[str, Specs] = {}
    for name, spec in pipeline.kohya_models().items():
        file = pipeline.lora_file(KOHYA_FILE, name)
        files[file] = {**files.get(file, {}), name: spec}
    return files


def kohya_tensors(pipeline: DiffusersFolder, adapters: Adapters, specs: Specs) -> dict[str, torch.Tensor]:
    """Empty if one of the LoRAs has more than this form can hold."""
    if not all(has_only_adapters(adapters[name]) for name in specs):
        return {}
    naming = _naming(pipeline)
    tensors: dict[str, torch.Tensor] = {}
    for name, spec in specs.items():
        layers = spec.adapters(adapters[name])
        if spec.kind == "dora":
            layers = {path: _with_scaled_norm(layer, spec.base_weight(path)) for path, layer in layers.items()}
        is_denoiser = name in pipeline.denoisers
        named = _of_denoiser(spec, layers, naming) if is_denoiser else _of_text_encoder(pipeline, name, layers, naming)
        for stored, layer in named:
            own = _by_ending(layer, has_alpha=naming.has_alpha)
            tensors |= {f"{stored}.{ending}": tensor for ending, tensor in own.items()}
    return tensors


def _with_scaled_norm(dora: Adapter, weight: torch.Tensor) -> Adapter:
    """ComfyUI divides `dora_scale` by the norms of the base weight, where PEFT takes those of the adapted one."""
    scaled = dora.row_factors(weight) * row_norms(weight)
    tensors = {name: tensor for name, tensor in dora.tensors.items() if name != MAGNITUDE}
    return replace(dora, tensors=tensors | {SCALED_NORM: scaled.reshape(-1, *[1] * (weight.ndim - 1))})


def _by_ending(layer: Adapter, *, has_alpha: bool) -> dict[str, torch.Tensor]:
    unscaled = layer.resized(layer.rank, layer.rank)
    if layer.kind == "lora" and not has_alpha:
        return {f"{name}.weight": tensor for name, tensor in unscaled.tensors.items()}
    if "lokr_w2" in layer.tensors:  # it shows no rank, so ComfyUI passes over its alpha
        layer = unscaled
    tensors = {_ENDINGS.get(name, name): tensor for name, tensor in layer.tensors.items()}
    return tensors | {"alpha": torch.tensor(float(layer.alpha))}


def _naming(pipeline: DiffusersFolder) -> KohyaNaming:
    naming = pipeline.naming()
    if all(re.fullmatch(naming.only_for, path) for spec in pipeline.kohya_models().values() for path in spec.sizes):
        return naming
    return KohyaNaming(originals=naming.originals, version=naming.version, architecture=naming.architecture)


def _of_denoiser(spec: LoraSpec, layers: Mapping[str, Adapter], naming: KohyaNaming) -> Named:
    modules, left = adaptable_layers(spec.plain), dict(layers)
    for original, paths in naming.originals(spec.plain, modules).items():
        present = [layers[path] for path in paths if path in layers]
        is_swapped = swaps_halves(spec.plain, paths[0])
        if not present or not _takes_original_name(spec.kind, naming, is_fused=len(paths) > 1, is_swapped=is_swapped):
            continue
        layer = present[0]
        if len(paths) > 1:
            zeros = {path: _no_change(layer, weight_shape(modules[path])[0]) for path in paths}
            layer = fuse([layers.get(path, zeros[path]) for path in paths])
        prefix = naming.prefix if naming.writes_originals else "diffusion_model."
        yield spelled(prefix, original), layer.with_halves_swapped() if is_swapped else layer
        for path in paths:
            left.pop(path, None)
    prefix = "transformer." if naming.writes_originals and spec.kind != "lora" else naming.prefix
    yield from ((spelled(prefix, path), layer) for path, layer in left.items())


def _takes_original_name(kind: str, naming: KohyaNaming, *, is_fused: bool, is_swapped: bool) -> bool:
    """Under diffusers' name, ComfyUI puts a change into its rows of a fused layer, and swaps its halves itself."""
    if kind == "dora" and is_swapped:  # it would not swap `dora_scale`
        return True
    return naming.writes_originals and (kind == "lora" or not (is_fused or is_swapped))


def _no_change(like: Adapter, rows: int) -> Adapter:
    zeros = {"lora_A": torch.zeros_like(like.tensors["lora_A"]), "lora_B": torch.zeros(rows, like.rank)}
    return replace(like, tensors=zeros)


def _of_text_encoder(pipeline: DiffusersFolder, name: str, layers: Mapping[str, Adapter], naming: KohyaNaming) -> Named:
    class_name, is_alone = pipeline.class_name(name), "text_encoder_2" not in pipeline.traits
    for own, layer in layers.items():
        path = text_encoder_path(class_name, own)
        yield spelled(text_encoder_prefix(name, class_name, path, naming, is_alone=is_alone), path), layer


def kohya_metadata(pipeline: DiffusersFolder, state: RunState, specs: Specs) -> dict[str, str]:
    """What the UIs show about a LoRA. It names no local path, and holds nothing of the data but its size."""
    config, naming = state.identity.config, _naming(pipeline)
    denoiser = next((name for name in pipeline.denoisers if name in specs), pipeline.denoiser)
    side = config.data.trained_resolutions[0]
    spec = specs.get(denoiser, next(iter(specs.values())))
    usual, is_lora = spec.usual, spec.kind == "lora"
    rates: dict[str, float | None] = {}
    for name in specs:
        rates.setdefault("ss_unet_lr" if name == denoiser else "ss_text_encoder_lr", config.models[name].lr)
    fields = {
        "ss_network_module": "networks.lora" if is_lora else "lycoris.kohya",
        "ss_network_args": None if is_lora else json.dumps(_lycoris_arguments(spec)),
        "ss_network_dim": usual.rank,
        "ss_network_alpha": float(usual.alpha if naming.has_alpha or not is_lora else usual.rank),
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
    if any(each.kind == "dora" for each in specs.values()):
        fields |= HAS_SCALED_NORMS
    if naming.architecture:
        fields |= {
            "modelspec.sai_model_spec": "1.0.0",
            "modelspec.architecture": f"{naming.architecture}/lora",
            "modelspec.implementation": "diffusers",
            "modelspec.title": f"LoRA at step {state.progress.step}",
            "modelspec.resolution": f"{side}x{side}",
        }
    return pipeline.lora_metadata() | {key: str(value) for key, value in fields.items() if value is not None}


def _lycoris_arguments(spec: LoraSpec) -> dict[str, str]:
    if spec.kind == "dora":
        return {"algo": "lora", "dora_wd": "True", "wd_on_output": "True"}
    return {"algo": spec.kind} | ({"factor": str(spec.factor or -1)} if spec.kind == "lokr" else {})
