# @package _global_
# Fine-tune the denoiser of a video model, or both of its experts. With no pipeline=, that is the demo's miniature.
defaults:
  - /task: diffusion
  - override /pipeline: wan_mini
  - _self_

roles:
  denoiser: train
