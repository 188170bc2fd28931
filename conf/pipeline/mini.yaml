# @package _global_
defaults:
  - _stable_diffusion
  - _self_

pipeline:
  _target_: trainer.families.miniature.Miniature

models:
  unet:
    lr: ${by_mode:${.mode},7e-4,3e-3}
  text_encoder:
    lr: ${by_mode:${.mode},7e-4,3e-3}
  vae:
    lr: ${default_lr:2e-4}

data:
  resolution: 32
  workers: 0

sample:
  steps: 20
  guidance: 2.0
