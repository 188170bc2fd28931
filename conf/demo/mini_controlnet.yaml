# @package _global_
defaults:
  - _shared
  - _self_

data:
  path: shapes:basic
models:
  controlnet:
    lr: 2e-3
train:
  steps: 300
