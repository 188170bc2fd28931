# @package _global_
defaults:
  - clip
  - _self_

pipeline:
  _target_: trainer.families.clip.TinyClip
  random_weights: true

models:
  clip:
    path: null
    lr: ${default_lr:2e-3}

data:
  resolution: 32
  workers: 0
