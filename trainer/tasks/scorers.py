"""Judges of generated images: frozen models of the run, and Python functions."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.functional import cosine_similarity

from trainer.errors import InputError, suggest
from trainer.families.base import Pipeline
from trainer.fields import find
from trainer.models.pretrained import TransformersSpec, library_class
from trainer.sharding.composite import Composite

if TYPE_CHECKING:
    from PIL.Image import Image

_IMAGE_TEXT_MODELS = ("CLIPModel", "SiglipModel")
_OUTPUTS = ("image_embeds", "pooler_output", "logits")


@dataclass
class Scores:
    """On the host, in fp32, with a row for each image. At least one of them is there."""

    values: torch.Tensor | None = None
    features: torch.Tensor | None = None


Scorer = Callable[[Composite, Sequence[Any], Sequence[str]], Scores]
"""Takes this rank's images or videos, and their prompts. All ranks call it together."""


def scorer_label(name: str) -> str:
    """What its metrics are named after."""
    return name.replace(":", ".").rpartition(".")[2]


def open_scorer(key: str, name: str, pipeline: Pipeline) -> Scorer:
    """`name` is a frozen model, or the import path of a function. `key` is the setting that gave it."""
    if name in pipeline.config.models:
        scorer = _open_model(key, name, pipeline)
    else:
        function = _find_function(key, name, pipeline)
        if "videos" in inspect.signature(function).parameters:
            if not pipeline.makes_video:
                raise InputError(
                    f"{key}: {name} takes `videos`, and this family makes still images. Name them `images`."
                )
            return functools.partial(_call_function, f"{key}: {name}", function, "videos")
        scorer = functools.partial(_call_function, f"{key}: {name}", function, "images")
    return functools.partial(_frame_by_frame, scorer) if pipeline.makes_video else scorer


def _frame_by_frame(scorer: Scorer, models: Composite, videos: Sequence[Any], prompts: Sequence[str]) -> Scores:
    """The mean over each video's frames, of which all videos of a batch have as many."""
    by_frame = [scorer(models, images, prompts) for images in zip(*(video.frames for video in videos), strict=True)]
    columns = [each.values for each in by_frame], [each.features for each in by_frame]
    return Scores(*(None if rows[0] is None else torch.stack(rows).mean(0) for rows in columns))  # type: ignore[arg-type]


def _find_function(key: str, name: str, pipeline: Pipeline) -> Callable[..., Any]:
    if scorer_label(name) == name:
        raise InputError(
            f"{key}: '{name}' is no model, and no function such as module.function. Add the model with "
            f"+models.{name}.path=PATH. {suggest(name, pipeline.config.models)}"
        )
    function = find(key, name)
    if not callable(function) or isinstance(function, type):
        raise InputError(f"{key}: {name} must be a function of `images` and `prompts`.")
    return function


def _open_model(key: str, name: str, pipeline: Pipeline) -> Scorer:
    models = pipeline.config.models
    if models[name].trained or models[name].ema_of or name in pipeline.traits:
        raise InputError(f"{key}: {name} cannot judge samples. It must be a frozen model that is added to the run.")
    spec = pipeline.bases[name]
    if not isinstance(spec, TransformersSpec):
        return functools.partial(_call_module, f"{key}: {name}", name)
    if spec.class_name in _IMAGE_TEXT_MODELS:
        model: Any = spec.build_empty()
        length = model.config.text_config.max_position_embeddings
        return functools.partial(_align, name, _processor(key, "AutoProcessor", spec), length)
    return functools.partial(_call_encoder, f"{key}: {name}", name, _processor(key, "AutoImageProcessor", spec))


def _processor(key: str, class_name: str, spec: TransformersSpec) -> Any:
    try:
        return library_class("transformers", class_name).from_pretrained(spec.folder, trust_remote_code=False)
    except Exception as error:  # each part of a processor raises what it likes
        reason = " ".join(str(error).split())[:400]
        raise InputError(f"{key}: cannot load the image processor of {spec.origin}: {reason}") from None


def _as_scores(source: str, result: Any, images: int) -> Scores:
    wanted = f"{source} must give one number, or one vector of features, for each image"
    try:
        rows = result if isinstance(result, torch.Tensor) else torch.stack([torch.as_tensor(row) for row in result])
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{wanted}, not this {type(result).__name__}.") from None
    if rows.shape[:1] != (images,):
        raise InputError(f"{wanted}. For {images} image(s) it gave the shape {list(rows.shape)}.")
    rows = rows.detach().float().cpu().reshape(images, -1)
    return Scores(values=rows[:, 0]) if rows.shape[1] == 1 else Scores(features=rows)


def _call_function(
    source: str, function: Callable[..., Any], keyword: str, _: Composite, made: Sequence[Any], prompts: Sequence[str]
) -> Scores:
    return _as_scores(source, function(**{keyword: list(made)}, prompts=list(prompts)), len(made))


def _call_module(source: str, name: str, models: Composite, images: Sequence["Image"], _: Sequence[str]) -> Scores:
    from trainer.data.images import to_tensor

    result = models[name](models.to_device(torch.stack([to_tensor(image) for image in images])))
    return _as_scores(source, models.to_host(result) if isinstance(result, torch.Tensor) else result, len(images))


def _call_encoder(
    source: str, name: str, processor: Any, models: Composite, images: Sequence["Image"], _: Sequence[str]
) -> Scores:
    pixels = processor(list(images), return_tensors="pt").pixel_values
    output = models[name](pixel_values=models.to_device(pixels))
    kind = next((kind for kind in _OUTPUTS if kind in output), None)
    if kind is None or (kind == "logits" and output.logits.shape[1:] != (1,)):
        raise InputError(
            f"{source} gives neither pooled features nor one score. For a classifier, set models.{name}._target_ to "
            "its backbone, such as transformers.ResNetModel."
        )
    return _as_scores(source, models.to_host(output[kind]), len(images))


def _align(
    name: str, processor: Any, length: int, models: Composite, images: Sequence["Image"], prompts: Sequence[str]
) -> Scores:
    """With no mask: CLIP is causal and pools at the end token, and SigLIP was trained to read the padding."""
    pixels = processor.image_processor(list(images), return_tensors="pt").pixel_values
    length = min(length, processor.tokenizer.model_max_length)
    text = processor.tokenizer(list(prompts), padding="max_length", truncation=True, max_length=length)
    embedded = models.within(name, _embed, models.to_device(pixels), models.to_device(torch.tensor(text.input_ids)))
    of_images, of_prompts = (models.to_host(each).float() for each in embedded)
    return Scores(cosine_similarity(of_images, of_prompts), of_images)


def _embed(model: Any, pixels: torch.Tensor, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    images = model.get_image_features(pixel_values=pixels).pooler_output
    return images, model.get_text_features(input_ids=ids).pooler_output
