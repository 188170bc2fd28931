# @package _global_
defaults:
  - vlm
  - _self_

pipeline:
  _target_: trainer.families.vision_language.TinyVisionLanguage

models:
  vision_tower:
    path: null
    lr: ${default_lr:1e-3}
  language_model:
    path: null
    lr: ${default_lr:2e-3}
  projector:
    lr: ${default_lr:2e-3}
  encoder:
    lr: ${default_lr:2e-3}

data:
  resolution: 32
  workers: 0
