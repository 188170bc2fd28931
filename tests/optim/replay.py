"""Lets a reference optimizer step on the very gradients that a run had.

Muon and 8-bit moments round coarsely, and so magnify the last bit of a gradient: torch's own Muon ends up to 0.13 away
when its gradients change by a millionth. So the gradients are compared first, and then the steps that follow from them.
"""

import multiprocessing.util
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from trainer.optim.updater import Updater
from trainer.sharding.shards import local
from trainer.training.step import Stepper

BLOCK = 256


def _folder_beside(run_folder):
    return Path(f"{run_folder}-gradients")


@dataclass
class RecordGradients:
    """A `prepare` of `train`. It reads no tensor before the run has ended. `then` is another `prepare`."""

    then: object = None

    def __call__(self, rank):
        if self.then:
            self.then(rank)
        self.by_step, take_step, update = defaultdict(dict), Stepper.step, Updater.step

        def step(stepper, batch):
            self.stepper = stepper
            return take_step(stepper, batch)

        def record_and_update(updater, optimizer, *arguments):
            self.record(optimizer)
            update(updater, optimizer, *arguments)

        Stepper.step, Updater.step = step, record_and_update
        multiprocessing.util.Finalize(None, self.write, [rank], exitpriority=0)

    def record(self, optimizer):
        [name] = [name for name, each in self.stepper._optimizers.items() if each is optimizer]
        parameters = self.stepper._engine.root[name].named_parameters()
        gradients = {key: local(p.grad).clone() for key, p in parameters if p.grad is not None}
        self.by_step[self.stepper.progress.step + 1][name] = gradients

    def write(self, rank):
        for step, by_model in self.by_step.items():
            folder = _folder_beside(self.stepper._task.config.output_dir) / str(step)
            folder.mkdir(parents=True, exist_ok=True)
            on_host = {name: {key: value.cpu() for key, value in own.items()} for name, own in by_model.items()}
            torch.save(on_host, folder / str(rank))


@dataclass
class Replay:
    """The `on_gradients` of `jobs.fit`. The tolerance is a share of each gradient's norm."""

    run: object
    name: str
    tolerance: float = 1e-4

    def __call__(self, model, step):
        files = sorted((_folder_beside(self.run.folder) / str(step)).iterdir())
        of_ranks = [torch.load(file)[self.name] for file in files]
        for key, parameter in model.named_parameters():
            if parameter.grad is None:
                continue
            shards = []
            for of_rank in of_ranks:  # once the tensor is whole, the other ranks hold copies
                if sum(map(len, shards)) < len(parameter):
                    shards.append(of_rank[key])
            recorded = torch.cat(shards).float()
            error, norm = recorded.dist(parameter.grad), parameter.grad.norm()
            assert error <= self.tolerance * norm, f"{self.name}.{key}: step {step}'s gradient is off by {error / norm}"
            parameter.grad, parameter.shard_sizes = recorded, [shard.numel() for shard in shards]


class AdamW8bitOnShards:
    """torchao's, on a copy of `quantized` in which each shard starts a new block, as it does in a run."""

    def __init__(self, groups, quantized, lr):
        from torchao.optim import AdamW8bit

        self._quantized, self._places = quantized, None
        self._padded = nn.Parameter(torch.zeros(2 * quantized.numel()))
        for group in groups:
            group["params"] = [self._padded if p is quantized else p for p in group["params"]]
        self._inner = AdamW8bit(groups, lr)
        self.param_groups = self._inner.param_groups

    @torch.no_grad()
    def step(self):
        self._lay_out(self._quantized.shard_sizes)
        self._padded.copy_(self._spread(self._quantized))
        self._padded.grad = self._spread(self._quantized.grad)
        self._inner.step()
        self._quantized.copy_(self._padded[self._places].view_as(self._quantized))

    def _lay_out(self, sizes):
        """On another number of shards, the moments are rounded once more, to the new blocks."""
        room = -(-sizes[0] // BLOCK) * BLOCK
        before = self._places
        self._places = torch.cat([index * room + torch.arange(size) for index, size in enumerate(sizes)])
        if before is not None and not torch.equal(before, self._places):
            for key in ("exp_avg", "exp_avg_sq"):
                moment = self._inner.state[self._padded][key]
                moment.copy_(self._spread(moment.dequantize()[before]))

    def _spread(self, tensor):
        return torch.zeros_like(self._padded).index_copy(0, self._places, tensor.flatten())
