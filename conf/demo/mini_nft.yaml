# @package _global_
defaults:
  - _shared
  - _self_

data:
  path: shapes:prompts
task:
  rewards: [trainer.demo.rewards.half_size]
  kl_weight: 2.0  # or the shapes lose their form as they shrink
fsdp:
  wrap_policy: whole
models:
  unet:
    lr: ${by_mode:${.mode},5e-5,5e-4}
train:
  steps: 100
  batch_size: 32
sample:
  every: 50
