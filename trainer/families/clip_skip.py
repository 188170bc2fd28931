"""`pipeline.clip_skip`: which layer of CLIP the denoiser reads, counted from the end and from 1, as kohya does.

The stock pipelines skip no layer of a negative prompt. So in samples, `unskipped` marks the rows that skip none.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from trainer.errors import InputError
from trainer.models.lora_files import KOHYA_FILE
from trainer.models.weights import read_header

if TYPE_CHECKING:
    from trainer.families.latent_diffusion import LatentDiffusion

_DEFAULT_LAYERS = 12


def check_clip_skip(family: "LatentDiffusion", skip: int) -> None:
    if "unskipped" not in inspect.signature(family.encode_text).parameters:
        raise InputError(
            f"pipeline.clip_skip does not apply to {type(family).__name__}, which has its own encode_text."
        )
    for name in family.clip_encoders:
        if skip > (layers := family.model_config(name).get("num_hidden_layers", _DEFAULT_LAYERS)):
            raise InputError(f"pipeline.clip_skip={skip} must be at most {layers}, the number of layers of {name}.")


def clip_skip_warnings(family: "LatentDiffusion") -> list[str]:
    """kohya's configs often say `clip_skip = 1` for SDXL, where its scripts ignore the setting."""
    skip, usual = family.config.pipeline.clip_skip, family.usual_clip_skip
    if not skip:
        return _lora_warnings(family) if family.clip_encoders and usual == 1 else []
    if skip >= usual:
        return []
    return [f"pipeline.clip_skip={skip} is not this family's usual layer, which is {usual}. Leave it unset for that."]


def _lora_warnings(family: "LatentDiffusion") -> list[str]:
    """Of the LoRAs to start from whose kohya metadata says that they were trained on an earlier layer."""
    paths = [Path(path).expanduser() for path in map(family.adapter_path, family.specs) if path]
    files = dict.fromkeys(path / KOHYA_FILE if path.is_dir() else path for path in paths)
    skips = {file: read_header(file)[1].get("ss_clip_skip", "") for file in files if file.is_file()}
    return [
        f"{file} was trained at clip skip {skip}, and this run skips no layer. To match, add pipeline.clip_skip={skip}"
        for file, skip in skips.items()
        if skip.isdecimal() and int(skip) > 1
    ]


def clip_skip_lines(family: "LatentDiffusion") -> list[str]:
    """The end of the Python that loads an export."""
    skip, usual = family.config.pipeline.clip_skip, family.usual_clip_skip
    if not skip or skip == usual:
        return []
    lines = [
        f"# Trained at clip skip {skip}, as kohya and the web UIs count. "
        f"In diffusers that is pipe(prompt, clip_skip={skip - usual})"
    ]
    if family.stock_class == "StableDiffusionPipeline":
        lines.append("vars(pipe.text_encoder)['text_model'] = pipe.text_encoder  # for clip_skip under transformers 5")
    return lines


def chosen_layer(
    hidden_states: Sequence[torch.Tensor], skip: int | None, unskipped: torch.Tensor | None
) -> torch.Tensor:
    """For SDXL and SD3, which read the last layer but one by default, without the final norm."""
    return _unless(unskipped, hidden_states[-(skip or 2)], hidden_states[-2])


@contextmanager
def normalising_layer(model: Any, skip: int | None, unskipped: torch.Tensor | None) -> Iterator[None]:
    """For SD 1 and 2. The final norm is handed the earlier layer inside the model's call, where it has its weights."""
    if not skip:
        yield
        return
    outputs: list[torch.Tensor] = []
    with (
        model.encoder.layers[-skip].register_forward_hook(lambda _, args, output: outputs.append(output)),
        model.final_layer_norm.register_forward_pre_hook(lambda _, args: _unless(unskipped, outputs.pop(), args[0])),
    ):
        yield


def _unless(unskipped: torch.Tensor | None, skipped: torch.Tensor, usual: torch.Tensor) -> torch.Tensor:
    return skipped if unskipped is None else torch.where(unskipped[:, None, None], usual, skipped)
