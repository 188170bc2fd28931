"""AdamW with 8-bit moments, through torchao's step and quantisation.

torchao's own class leaves a shard in fp32 unless it is a whole number of blocks, and cannot load its state on another
number of ranks. Here each shard is padded to whole blocks, and the state is ordinary tensors:

    <moment>        the codes, in the parameter's shape
    <moment>_scale  one row for each shard, with the scale of each of its blocks
"""

import functools
import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.nn.functional import pad
from torchao.optim.adam import single_param_adam
from torchao.optim.quant_utils import create_dynamic_map, dequant_with_qmap, quantize_8bit_with_qmap, scale_tensor

from trainer.optim.rounding import rounding_paused
from trainer.optim.shards import ShardedOptimizer, zeros_like
from trainer.optim.updater import parameters_of
from trainer.sharding.shards import local, sharded_like

_BLOCK = 256
_LEAST_QUANTIZED = 4096
_BLOCKS_AT_ONCE = 1 << 15  # bounds the temporaries of a step that is not compiled
_MOMENTS = ("exp_avg", "exp_avg_sq")


class AdamW8bit(ShardedOptimizer):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})
        self._device = local(parameters_of(self)[0]).device
        self._maps = {m: torch.tensor(_code_values(m), dtype=torch.float32, device=self._device) for m in _MOMENTS}
        self._codes: dict[tuple[torch.Tensor, str], torch.Tensor] = {}
        """In blocks, with the padding. The state holds views of these."""
        # A GPU would launch a hundred kernels for each tensor. On a CPU, compiling costs more than it saves.
        self._step_blocks: Callable[..., None] = _step_blocks if self._device.type == "cpu" else _compiled_step

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        if not (active := self.with_gradients()):
            return
        for _, parameter in active:
            if not self.state[parameter]:
                self._start(parameter)
        numbers = self.count_step([parameter for _, parameter in active])
        skipped = numbers.new_zeros((), dtype=torch.bool) if self.found_inf is None else self.found_inf > 0
        rates = {id(group): numbers.new_ones(()) * group["lr"] for group in self.param_groups}
        for (group, parameter), number in zip(active, numbers, strict=True):
            state, weight, gradient = self.state[parameter], local(parameter), local(parameter.grad)
            # What changes from step to step is a tensor, so that a compiled step is compiled once.
            settings = skipped, number.clone(), rates[id(group)], *group["betas"], group["weight_decay"], group["eps"]
            if not _is_quantized(parameter):
                _step_floats(weight, gradient, [local(state[moment]) for moment in _MOMENTS], *settings)
            elif weight.numel():
                self._step_quantized(parameter, weight, gradient, settings)

    def _step_quantized(
        self, parameter: torch.Tensor, weight: torch.Tensor, gradient: torch.Tensor, settings: tuple[Any, ...]
    ) -> None:
        weights, gradients = _in_blocks(weight.detach()), _in_blocks(gradient)
        scales = {moment: local(self.state[parameter][f"{moment}_scale"])[0] for moment in _MOMENTS}
        for start in range(0, len(weights), _BLOCKS_AT_ONCE):
            some = slice(start, min(start + _BLOCKS_AT_ONCE, len(weights)))
            moments = [(self._codes[parameter, m][some], self._maps[m], scales[m][some]) for m in _MOMENTS]
            self._step_blocks(weights[some], gradients[some], moments, *settings)
        if weights.numel() != weight.numel() or not weight.is_contiguous():  # the blocks are a copy
            weight.copy_(weights.flatten()[: weight.numel()].view(weight.shape))

    def _start(self, parameter: torch.Tensor) -> None:
        self.state[parameter]["step"] = 0
        for moment in _MOMENTS:
            if _is_quantized(parameter):
                self._allocate(parameter, moment)
            else:
                self.state[parameter][moment] = zeros_like(parameter)

    def _allocate(self, parameter: torch.Tensor, moment: str) -> None:
        """Every shard has room for as many blocks as the first, so that the scales are one matrix."""
        weight, state = local(parameter), self.state[parameter]
        blocks = math.ceil(len(self.shards.rows(parameter, 0)) * math.prod(parameter.shape[1:]) / _BLOCK)
        codes = weight.new_full((blocks, _BLOCK), _code_values(moment).index(0), dtype=torch.uint8)
        self._codes[parameter, moment] = codes
        state[moment] = sharded_like(parameter, codes.flatten()[: weight.numel()].view(weight.shape))
        scales = weight.new_zeros((1, blocks), dtype=torch.float32)
        if isinstance(parameter, DTensor):
            scales = DTensor.from_local(scales, parameter.device_mesh, parameter.placements).to(weight.device)
        state[f"{moment}_scale"] = scales

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes this rank's rows of the codes, and the scales of all the ranks that saved them."""
        parameters = parameters_of(self)
        for index, saved in state_dict["state"].items():
            self._start(parameter := parameters[index])
            state = self.state[parameter]
            state["step"] = saved["step"]
            for moment in _MOMENTS:
                local(state[moment]).copy_(local(saved[moment]))
                if _is_quantized(parameter) and local(parameter).numel():
                    self._load_scales(parameter, moment, saved[f"{moment}_scale"].to(self._device))

    def _load_scales(self, parameter: torch.Tensor, moment: str, saved: torch.Tensor) -> None:
        state = self.state[parameter]
        own_scales = local(state[f"{moment}_scale"])[0]
        if len(saved) == self.shards.count:
            own_scales.copy_(saved[self.shards.index])
            return
        # Blocks start anew in each shard, so on another number of ranks they hold other elements.
        width, rows = math.prod(parameter.shape[1:]), self.shards.rows(parameter)
        saved_shard_size = math.ceil(len(parameter) / len(saved)) * width
        elements = torch.arange(rows.start * width, rows.stop * width, device=self._device)
        scales = saved[elements // saved_shard_size, elements % saved_shard_size // _BLOCK]
        values = _in_blocks(self._maps[moment][local(state[moment]).flatten().int()] * scales)
        codes, scales = _quantized(values, self._maps[moment])
        self._codes[parameter, moment][: len(values)], own_scales[: len(values)] = codes, scales


def _is_quantized(parameter: torch.Tensor) -> bool:
    """torchao's rule, applied to the whole tensor so that every layout agrees."""
    return parameter.numel() >= _LEAST_QUANTIZED and parameter.numel() % _BLOCK == 0


@functools.cache
def _code_values(moment: str) -> list[float]:
    return create_dynamic_map(signed=moment == "exp_avg")


def _in_blocks(tensor: torch.Tensor) -> torch.Tensor:
    flat, missing = tensor.flatten(), -tensor.numel() % _BLOCK
    return (pad(flat, (0, missing)) if missing else flat).view(-1, _BLOCK)


def _stepped(
    weight: torch.Tensor, gradient: torch.Tensor, moments: list[torch.Tensor], step: torch.Tensor, *settings: Any
) -> torch.Tensor:
    """The new weight, in fp32. The moments move in place."""
    new = weight.to(torch.float32, copy=True)
    single_param_adam(new, gradient, step, *moments, None, *settings, IS_ADAMW=True, BF16_STOCHASTIC_ROUND=False)
    return new


def _step_floats(
    weight: torch.Tensor, gradient: torch.Tensor, moments: list[torch.Tensor], skipped: torch.Tensor, *settings: Any
) -> None:
    floats = [moment.to(torch.float32, copy=True) for moment in moments]
    for old, new in zip([weight, *moments], [_stepped(weight, gradient, floats, *settings), *floats], strict=True):
        old.copy_(torch.where(skipped, old, new))


def _step_blocks(
    weights: torch.Tensor,
    gradients: torch.Tensor,
    moments: list[tuple[torch.Tensor, ...]],
    skipped: torch.Tensor,
    *settings: Any,
) -> None:
    """Each of `moments` is its codes, the values that codes stand for, and its scales."""
    floats = [dequant_with_qmap(*moment) for moment in moments]
    weights.copy_(torch.where(skipped, weights, _stepped(weights, gradients, floats, *settings)))
    for values, (codes, code_values, scales) in zip(floats, moments, strict=True):
        for old, new in zip((codes, scales), _quantized(values, code_values), strict=True):
            old.copy_(torch.where(skipped, old, new))


def _quantized(values: torch.Tensor, code_values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes, and the scales."""
    scaled, scales = scale_tensor(values, _BLOCK)
    return quantize_8bit_with_qmap(scaled, code_values), scales


def _compiled_step(weights: torch.Tensor, *arguments: Any) -> None:
    wide = weights.float()
    # It compiles once for each size, as in torchao.
    with torch._dynamo.utils.disable_cache_limit(), nullcontext() if wide is weights else rounding_paused():
        torch.compile(_step_blocks, fullgraph=True, dynamic=False)(wide, *arguments)
    if wide is not weights:
        weights.copy_(wide)
