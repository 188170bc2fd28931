# @package _global_
defaults:
  - override /pipeline: none

task:
  _target_: tests.support.split_tokens.Clips
  kind: plain

models:
  wan: {_target_: tests.support.split_tokens.wan, mode: train, lr: 1e-2}
  text: {_target_: tests.support.split_tokens.text, mode: train, lr: 1e-2}

backend: {name: cpu, shared_memory: false}
data: {workers: 0}
fsdp: {small_params: 0}
optimizer: {eps: 1e-5}
schedule: {name: cosine, warmup_steps: 3}
train: {steps: 4, batch_size: 3, max_grad_norm: 0.5}
