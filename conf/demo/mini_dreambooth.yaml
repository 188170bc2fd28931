# @package _global_
defaults:
  - _shared
  - _self_

data:
  path: shapes:subject
task:
  instance_prompt: a sks circle
  class_prompt: a circle
  class_images: 64
models:
  unet:
    lr: ${default_lr:2e-4}
  text_encoder:
    lr: ${default_lr:1e-4}
train:
  steps: 150
sample:
  per_prompt: 6
