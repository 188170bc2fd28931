# @package _global_
# Five copies of one model, each named after its optimizer and with a loss of its own.
defaults:
  - override /pipeline: none

task:
  _target_: tests.optim.jobs.EachAlone

models:
  adafactor:
    _target_: tests.optim.jobs.Net
    mode: train
    lr: 1e-2
    optimizer: {name: adafactor, weight_decay: 0.1}
  prodigy:
    _target_: tests.optim.jobs.Net
    mode: train
    lr: ${default_lr:1e-5}
    optimizer: {name: prodigy, weight_decay: 0.1, args: {d0: 1e-3}}
  muon:
    _target_: tests.optim.jobs.Net
    mode: train
    lr: 1e-2
    optimizer: {name: muon, args: {momentum: 0.875}}
  schedule_free:
    _target_: tests.optim.jobs.Net
    mode: train
    lr: 1e-2
    optimizer: {name: schedule_free, weight_decay: 0.1}
  adamw8bit:
    _target_: tests.optim.jobs.Net
    mode: train
    lr: 1e-2
    optimizer: {name: adamw8bit}

backend: {name: cpu, shared_memory: false}
data: {workers: 0}
fsdp: {wrap_policy: whole}
schedule: {name: cosine, warmup_steps: 3}
train: {steps: 8, batch_size: 4, max_grad_norm: null}
sample: {every: 0}
