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
    lr: ${by_mode:${.mode},2e-4,1e-3}
train:
  steps: 400
sample:
  every: 200
