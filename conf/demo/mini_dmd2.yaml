# @package _global_
defaults:
  - _shared
  - _self_

data:
  path: shapes:prompts
task:
  steps: 1
  student_every: 2
fsdp:
  wrap_policy: whole
optimizer:
  betas: [0.5, 0.99]
models:
  unet:
    lr: ${by_mode:${.mode},1e-4,1e-3}
  critic:
    lr: ${by_mode:${.mode},3e-4,2e-3}
train:
  steps: 800
sample:
  every: 400
