# @package _global_
defaults:
  - override /pipeline: none

task:
  _target_: tests.support.toys.Regression

models:
  first: {_target_: tests.support.toys.Odd, mode: train, lr: 1e-2}
  middle: {_target_: torch.nn.Linear, args: {in_features: 3, out_features: 3}}
  last: {_target_: torch.nn.Linear, args: {in_features: 3, out_features: 3}, mode: train, lr: 1e-2}

backend: {name: cpu, shared_memory: false}
data: {workers: 0}
fsdp: {wrap_policy: size, min_params: 1}
optimizer: {eps: 1e-5}
schedule: {name: cosine, warmup_steps: 3}
train: {steps: 6, batch_size: 4, max_grad_norm: 0.5}
