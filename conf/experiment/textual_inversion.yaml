# @package _global_
# Train the vectors of pipeline.new_tokens, with every other model frozen. Add roles.denoiser=lora for a LoRA too.
defaults:
  - /task: diffusion
  - _self_

models:
  new_tokens:
    mode: train
    lr: ${default_lr:5e-4}
