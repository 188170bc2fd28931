"""schedulefree's AdamW, with a step that works on local shards, and that the device can skip."""

from typing import Any

import torch
from schedulefree import AdamWScheduleFree

from trainer.optim.shards import descend_, lerp_, zeros_like
from trainer.optim.updater import Group, SkipsOnDevice
from trainer.sharding.shards import local, local_shards, sharded_like


class ScheduleFree(SkipsOnDevice, AdamWScheduleFree):
    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            coefficients = self._advance(group)
            active = [parameter for parameter in group["params"] if parameter.grad is not None]
            for parameter in active:
                if "z" not in self.state[parameter]:
                    self.state[parameter]["z"] = sharded_like(parameter, local(parameter).detach().clone())
                    self.state[parameter]["exp_avg_sq"] = zeros_like(parameter)
            for parameters in [active] if group["foreach"] and active else [[each] for each in active]:
                self._update(group, parameters, *coefficients)

    def _advance(self, group: Group) -> tuple[torch.Tensor, ...]:
        """Returns this step's rate, its share of the average, and the second moment's bias correction."""
        device = local(group["params"][0]).device
        counts = "k", "lr_max", "weight_sum"  # the library starts them as numbers, and a checkpoint may hold them so
        old = {key: torch.as_tensor(group[key], dtype=torch.float64, device=device) for key in counts}
        number = old["k"] + 1
        lr = group["lr"] * (number / max(1, group["warmup_steps"])).clamp(max=1.0)
        lr_max = old["lr_max"].maximum(lr)
        weight = number ** group["r"] * lr_max ** group["weight_lr_power"]
        weight_sum = old["weight_sum"] + weight
        for key, value in {"k": number, "lr_max": lr_max, "weight_sum": weight_sum}.items():
            group[key] = self.unless_skipped(value, old[key])
        return lr, torch.where(weight_sum > 0, weight / weight_sum, 0.0), 1 - group["betas"][1] ** number

    def _update(
        self, group: Group, parameters: list[Any], lr: torch.Tensor, share: torch.Tensor, correction: torch.Tensor
    ) -> None:
        beta1, beta2 = group["betas"]
        y, gradients = local_shards(parameters), local_shards([p.grad for p in parameters])
        z, exp_avg_sq = (local_shards([self.state[p][entry] for p in parameters]) for entry in ("z", "exp_avg_sq"))
        lerp_(exp_avg_sq, torch._foreach_mul(gradients, gradients), 1 - beta2, self.found_inf)
        denominators = torch._foreach_div(exp_avg_sq, correction.float())
        torch._foreach_sqrt_(denominators)
        torch._foreach_add_(denominators, group["eps"])
        torch._foreach_div_(gradients, denominators)
        if group["weight_decay"]:
            torch._foreach_add_(gradients, y, alpha=group["weight_decay"])
        lerp_(y, z, share, self.found_inf)
        descend_(y, gradients, lr * (1 - beta1 * (1 - share)), self.found_inf)
        descend_(z, gradients, lr, self.found_inf)
