"""Refuses a model whose own config asks for something that its family would not do."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from trainer.errors import InputError


def check_fields(origin: str, config: Mapping[str, Any], supported: Mapping[str, Sequence[Any]]) -> None:
    """`supported` has the values that are obeyed, by field. A field that the config leaves out has its default."""
    for field, values in supported.items():
        if field in config and config[field] not in values:
            raise InputError(
                f"The config of {origin} has {field}={json.dumps(config[field])}, which this family cannot obey. "
                f"It trains models that have {' or '.join(map(json.dumps, values))}."
            )


def check_channels(origin: str, config: Mapping[str, Any], channels: int) -> None:
    """`channels` is what the family gives the denoiser."""
    if (taken := config.get("in_channels", channels)) != channels:
        hint = " An inpainting or image-conditioned model needs a task of its own." if taken > channels else ""
        raise InputError(f"{origin} has in_channels={taken}, but the latents of the VAE give it {channels}.{hint}")
