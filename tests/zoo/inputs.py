"""Guesses the inputs of any model from the names of its arguments. Each function yields guesses, to try in turn."""

import inspect
import itertools

import torch

from tests.support.together import SAMPLES, Inputs, normal, tokens
from tests.zoo.shrink import IMAGE_SIDE


def _setting(config, *names, default=None):
    """The first of them that the config, or one inside it, has."""
    configs = [getattr(config, key, None) for key in getattr(config, "sub_configs", ())]
    values = (getattr(own, name, None) for name in names for own in (config, *configs))
    return next((value for value in values if value is not None), default)


def _first(value):
    return value[0] if isinstance(value, list | tuple) else value


def _each(*row):
    return torch.tensor([row] * SAMPLES)


def for_transformers(model, kind):
    config, arguments = model.config, inspect.signature(model.forward).parameters
    decoder = {"decoder_input_ids": tokens(5)} if config.is_encoder_decoder and "decoder_input_ids" in arguments else {}
    side = _first(_setting(config, "image_size", default=IMAGE_SIDE))
    pixels = {"pixel_values": normal(_setting(config, "num_channels", default=3), side, side)}
    if kind in ("vision", "convolutional"):
        yield Inputs({"pixel_values" if "pixel_values" in arguments else "_": pixels["pixel_values"]})
    elif kind == "audio":
        bins = _setting(
            config, "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "input_dim", default=80
        )
        frames = 2 * _setting(config, "max_source_positions", default=32)
        for shape in ((2000,), (bins, frames), (64, bins), (_setting(config, "max_length", default=64), bins)):
            yield Inputs({"_" if "input_ids" not in arguments else "input_features": normal(*shape)} | decoder)
    elif kind == "vision-language":
        yield from _with_images(config, arguments, pixels, decoder)
    else:
        for constants in ({}, {"use_cache": False}):
            yield Inputs({"input_ids": tokens(8)} | decoder, constants)


def _with_images(config, arguments, pixels, decoder):
    """How many tokens an image takes is not known, so the usual numbers are tried."""
    token, joined = _setting(config, "image_token_id", "image_token_index"), ()
    side, patch = pixels["pixel_values"].shape[-1], _first(_setting(config, "patch_size", default=16))
    if "image_grid_thw" in arguments:
        values = 3 * patch**2 * _setting(config, "temporal_patch_size", default=1)
        forms = [
            {"pixel_values": normal(16, *shape), "image_grid_thw": _each(1, 4, 4)}
            for shape in [(values,), (3, patch, patch)]
        ]
        joined = ("pixel_values",)
    else:
        sizes = {"image_sizes": _each(side, side)} if "image_sizes" in arguments else {}
        forms = [pixels | sizes, {"pixel_values": pixels["pixel_values"][:, None]} | sizes]
    patches = (side // patch) ** 2
    stated = _setting(config, "image_seq_length", "num_query_tokens", "mm_tokens_per_image", default=1)
    counts = dict.fromkeys([patches, 4, patches + 1, patches // 4, 16, stated, 1, 5, 64]) if token is not None else [0]
    for form, count in itertools.product(forms, counts):
        ids = torch.cat([tokens(2), torch.full((SAMPLES, count), token or 0), tokens(4)], dim=1)
        types = {"mm_token_type_ids": (ids == token).long()} if "mm_token_type_ids" in arguments else {}
        yield Inputs({"input_ids": ids, "attention_mask": torch.ones_like(ids)} | form | types | decoder, joined=joined)


def for_diffusers(model, kind):
    config, arguments = model.config, inspect.signature(model.forward).parameters
    channels = _setting(config, "in_channels", "audio_channels", "input_channels", default=3)
    # A UNet that ends at one pixel would normalise single numbers, and so amplify rounding errors without bound.
    side = {"vae": 32, "unet": 16}.get(kind, 8)
    shapes = [(channels, side, side), (channels, 5, side, side), (channels, 1, side, side), (1, channels, side, side)]
    shapes += [(3, 7, side, side), (16, channels), (channels, 2048 if kind == "vae" else 32)]
    names = ("joint_attention_dim", "caption_channels", "text_embed_dim", "text_dim", "cross_attention_dim")
    widths = dict.fromkeys([_first(_setting(config, *names, default=32)), 32])
    axes = len(_setting(config, "axes_dims_rope", default=range(3)))
    for shape, width in itertools.product(shapes, widths if kind != "vae" else [0]):
        rows = {
            "_": normal(*shape),
            "timestep": torch.arange(1.0, SAMPLES + 1),
            "encoder_hidden_states": normal(6, width),
        }
        rows["pooled_projections"] = normal(_setting(config, "pooled_projection_dim", default=32))
        rows["encoder_attention_mask"] = torch.ones(SAMPLES, 6)
        if _setting(config, "guidance_embeds"):
            rows["guidance"] = torch.ones(SAMPLES)
        if _setting(config, "num_embeds_ada_norm", "num_class_embeds"):
            rows["class_labels"] = torch.arange(SAMPLES)
        constants = {"img_ids": torch.arange(16.0)[:, None].repeat(1, axes), "txt_ids": torch.zeros(6, axes)}
        constants["img_shapes"] = [(1, 4, 4)]
        yield Inputs(*({k: v for k, v in given.items() if k in arguments or k == "_"} for given in (rows, constants)))


def for_images(model):
    own_side = getattr(model, "pretrained_cfg", {}).get("input_size", [224])[-1]
    for side in (IMAGE_SIDE, own_side):
        yield Inputs({"_": normal(3, side, side)})
