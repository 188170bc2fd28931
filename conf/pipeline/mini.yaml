# @package _global_
defaults:
  - _stable_diffusion
  - _self_
  # Demo data and lengths belong to the miniature, so a real model never inherits them.
  - optional /demo: ${experiment}

pipeline:
  _target_: trainer.pipelines.miniature.Miniature

models:
  unet:
    lr: 7e-4
  text_encoder:
    lr: 7e-4
  vae:
    lr: 2e-4

data:
  resolution: 32
  workers: 0

sample:
  steps: 20
  guidance: 2.0
