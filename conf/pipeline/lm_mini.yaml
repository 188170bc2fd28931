# @package _global_
defaults:
  - lm
  - _self_

pipeline:
  _target_: trainer.families.language_model.TinyLanguageModel

models:
  language_model:
    path: null
    lr: ${default_lr:3e-3}

data:
  workers: 0
