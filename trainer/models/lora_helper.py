"""`models.<name>.helper_lora`: a frozen LoRA that is applied in the loss, and to no sample or export.

Its matrices are buffers that no `state_dict` holds, so it suits a model of any mode, sharded or quantised.
"""

from contextlib import AbstractContextManager
from types import MethodType
from typing import Any

import torch
import xxhash
from torch import nn

from trainer.errors import InputError
from trainer.models.lora import adapter_file
from trainer.models.lora_layers import start_from, weight_shape
from trainer.models.lora_names import KnownNames
from trainer.models.settings import HelperLoraConfig
from trainer.models.spec import ModelSpec
from trainer.patching import replaced


class HelperLora:
    are_applied = True

    def __init__(self, name: str, base: ModelSpec, options: HelperLoraConfig, known_names: KnownNames) -> None:
        key, self._plain = f"models.{name}.helper_lora.path", base.build_empty()
        self.start = start_from(adapter_file(key, str(options.path), name), name, self._plain, known_names)
        if self.start.kind != "lora" or self.start.weights:
            why = "it also holds trained layers" if self.start.weights else f"it is of the kind {self.start.kind}"
            raise InputError(f"{key}: {self.start.file.path} is not a plain LoRA: {why}.")
        self._scale = options.scale

    def fingerprint(self) -> str:
        """Of what it adds to each layer, wherever the file is and whatever it calls them."""
        digest = xxhash.xxh3_64()
        for path, layer in sorted(self.start.layers.items()):
            digest.update(f"{path} {layer.alpha}".encode())
            for name in ("lora_A", "lora_B"):
                digest.update(layer.tensors[name].contiguous().numpy().data)
        return digest.hexdigest()

    def apply_to(self, model: nn.Module, dtype: torch.dtype) -> None:
        """Its output is added to that of each layer, outside any adapter that is trained there."""
        for path, adapter in self.start.layers.items():
            plain, layer = self._plain.get_submodule(path), model.get_submodule(path)
            down = adapter.tensors["lora_A"].reshape(adapter.rank, *weight_shape(plain)[1:])
            up = adapter.tensors["lora_B"] * (self._scale * adapter.alpha / adapter.rank)
            layer.register_buffer("helper_down", down.to(dtype, copy=True), persistent=False)
            layer.register_buffer("helper_up", up.to(dtype), persistent=False)
            layer.forward = MethodType(_forward_with_helper, layer)


def without_helper_loras() -> AbstractContextManager[None]:
    return replaced(HelperLora, "are_applied", False)


def _forward_with_helper(layer: Any, inputs: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    output = type(layer).forward(layer, inputs, *args, **kwargs)  # looked up now, since quantising changes the class
    if not HelperLora.are_applied:
        return output
    inputs, down, up = (tensor.to(output.dtype) for tensor in (inputs, layer.helper_down, layer.helper_up))
    if down.ndim == 2:
        return output + nn.functional.linear(nn.functional.linear(inputs, down), up)
    convolution = getattr(layer, "base_layer", layer)
    return output + nn.functional.conv2d(convolution._conv_forward(inputs, down, None), up[:, :, None, None])
