# @package _global_
# Fine-tune the denoiser and its text encoders together.
defaults:
  - /task: diffusion
  - _self_

roles:
  denoiser: train
  text_encoders: train
