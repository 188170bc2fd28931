# @package _global_
defaults:
  - _shared
  - _self_

data:
  path: shapes:prompts
task:
  beta: 200.0
fsdp:
  wrap_policy: whole
models:
  unet:
    lr: ${by_mode:${.mode},2e-5,2e-4}
train:
  steps: 100
