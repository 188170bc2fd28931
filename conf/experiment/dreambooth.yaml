# @package _global_
# Teach the denoiser and its text encoders one subject from a few pictures.
defaults:
  - /task: dreambooth
  - _self_

roles:
  denoiser: train
  text_encoders: train
