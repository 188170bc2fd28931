# @package _global_
defaults:
  - chat
  - _self_

pipeline:
  _target_: trainer.families.chat.TinyChatModel

models:
  vlm:
    path: null
    lr: ${default_lr:1e-3}

data:
  workers: 0
