# @package _global_
# Train the autoencoder and the text encoders through a frozen denoiser.
defaults:
  - /task: diffusion
  - _self_

roles:
  autoencoder: train
  text_encoders: train
fsdp:
  wrap_policy: size
