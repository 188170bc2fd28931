# @package _global_
# Diffusion-DPO on preference pairs. With roles.denoiser=lora, the reference takes no memory.
defaults:
  - /task: dpo
  - _self_

roles:
  denoiser: train
data:
  pairs: true
models:
  reference:
    copy_of: denoiser
