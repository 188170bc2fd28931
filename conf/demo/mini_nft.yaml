# @package _global_
defaults:
  - _shared
  - _self_

data:
  path: shapes:prompts
task:
  rewards: [trainer.demo.rewards.half_size]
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
