# @package _global_
# Teach the denoiser and its text encoders one subject from a few images.
defaults:
  - /task: dreambooth
  - _self_

roles:
  denoiser: train
  text_encoders: train
