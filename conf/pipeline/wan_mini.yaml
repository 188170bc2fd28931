# @package _global_
defaults:
  - wan
  - _self_

pipeline:
  _target_: trainer.families.wan.MiniatureWan
  path: null
  t5_tokens: 8

models:
  transformer:
    lr: ${by_mode:${.mode},1e-3,3e-3}
  transformer_2:
    lr: ${by_mode:${.mode},1e-3,3e-3}

data:
  resolution: 32
  frames: 9
  fps: 8
  workers: 0

sample:
  per_prompt: 2
  steps: 20
  guidance: 2.0
