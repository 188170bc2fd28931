# @package _global_
defaults:
  - _shared
  - _self_

data:
  path: shapes:prompts
fsdp:
  wrap_policy: whole
models:
  unet:
    lr: ${by_mode:${.mode},1.5e-5,2e-4}
task:
  huber_c: 0.01
train:
  steps: 600
sample:
  every: 300
