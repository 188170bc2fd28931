"""`models.<name>.quantize`: frozen linear layers in 8 or 4 bits, quantised by torchao as they load.

A layer keeps one tensor of bytes, in which each row holds its codes and then its scales. FSDP shards and gathers that
like any other parameter, on any number of ranks, which torchao's own tensor classes do not allow.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from trainer.sharding.modules import WeightSource, covers, paths_by_parameter
from trainer.sharding.precision import fp32_patterns

PACKED = "packed_weight"
_NF4_BLOCK, _NF4_SCALE_BLOCK = 64, 256  # as in QLoRA (Dettmers et al. 2023)


def quantizable_layers(model: Any, kind: str) -> Iterator[str]:
    """All frozen linear layers, but for the output head, tied weights and those that the model keeps in fp32."""
    paths, patterns = paths_by_parameter(model), fp32_patterns(model, "bf16")
    head = getattr(model, "get_output_embeddings", lambda: None)()
    for path, layer in model.named_modules():
        if type(layer) is not nn.Linear or layer is head or not isinstance(layer.weight, nn.Parameter):
            continue
        is_free = not layer.weight.requires_grad and len(paths[layer.weight]) == 1
        if is_free and (kind == "int8" or layer.in_features % 2 == 0) and not any(covers(p, path) for p in patterns):
            yield path


class QuantizedLinear(nn.Linear):
    packed_weight: nn.Parameter
    kind: str
    dtype: torch.dtype

    @classmethod
    def convert(cls, layer: Any, kind: str) -> None:
        """In place, on the meta device."""
        dtype = layer.weight.dtype
        del layer.weight
        layer.__class__, layer.kind, layer.dtype = cls, kind, dtype
        scale_bytes = 4 if kind == "int8" else layer.in_features // layer.block_size * dtype.itemsize
        packed = torch.empty(layer.out_features, layer.code_bytes + scale_bytes, dtype=torch.uint8, device="meta")
        layer.register_parameter(PACKED, nn.Parameter(packed, requires_grad=False))

    @property
    def code_bytes(self) -> int:
        return self.in_features if self.kind == "int8" else self.in_features // 2

    @property
    def block_size(self) -> int:
        return math.gcd(self.in_features, _NF4_BLOCK)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """For code that reads it instead of calling the layer."""
        return self.unpack(self.packed_weight)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = _Product.apply(inputs, self.packed_weight, self)
        return outputs if self.bias is None else outputs + self.bias

    def read_packed(self, reader: WeightSource, name: str, rows: slice, device: torch.device) -> Tensor:
        from torchao.quantization import Int8Tensor, PerRow, to_nf4

        if self.kind == "int8":
            int8 = Int8Tensor.from_hp(reader.read(name, rows).to(device, self.dtype), PerRow())
            return torch.cat([int8.qdata.view(torch.uint8), int8.scale.view(torch.uint8)], 1)
        # NF4's scales are quantised around their mean, so each rank needs the whole of this one tensor.
        weight = reader.read(name).to(device, self.dtype).contiguous()
        nf4 = to_nf4(weight, self.block_size, math.gcd(weight.numel() // self.block_size, _NF4_SCALE_BLOCK))
        scales = nf4.dequantize_scalers(nf4.quantized_scalers, nf4.quantization_factor, nf4.scaler_block_size)
        parts = [part.view(torch.uint8).view(len(weight), -1) for part in (nf4.quantized_data, scales)]
        return torch.cat(parts, 1)[rows]

    def unpack(self, packed: Tensor) -> Tensor:
        codes, scales = packed[:, : self.code_bytes], packed[:, self.code_bytes :].flatten().clone()
        if self.kind == "int8":
            return (codes.view(torch.int8) * scales.view(torch.float32)[:, None]).to(self.dtype)
        levels = nn.functional.embedding(codes.int(), nf4_pairs(packed.device, self.dtype))
        return (levels.view(-1, self.block_size) * scales.view(self.dtype)[:, None]).view(len(packed), -1)


@functools.cache
def nf4_pairs(device: torch.device, dtype: torch.dtype) -> Tensor:
    """The two levels that each byte stands for."""
    from torchao.quantization import to_nf4

    levels = to_nf4(torch.ones(_NF4_BLOCK), _NF4_BLOCK, 1).nf4
    return torch.cartesian_prod(levels, levels).to(device, dtype)


class _Product(torch.autograd.Function):
    """Unpacks the weight again for the backward pass. Autograd would keep every layer's unpacked copy."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, packed: Tensor, layer: QuantizedLinear) -> Tensor:
        context.layer = layer
        context.save_for_backward(packed)
        return nn.functional.linear(inputs, layer.unpack(packed))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return gradient @ context.layer.unpack(*context.saved_tensors).to(gradient.dtype), None, None
