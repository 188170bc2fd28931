# @package _global_
defaults:
  - _shared
  - _self_

data:
  path: shapes:basic
task:
  caption_dropout: 0.5  # so that the outline is often all that there is to go by
fsdp:
  wrap_policy: whole
models:
  controlnet:
    lr: ${default_lr:4e-3}
train:
  steps: 500
