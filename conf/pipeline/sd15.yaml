# @package _global_
defaults:
  - _stable_diffusion
  - _self_

pipeline:
  path: stable-diffusion-v1-5/stable-diffusion-v1-5

data:
  resolution: 512
