# @package _global_
pipeline:
  _target_: trainer.families.ddpm.Ddpm
  path: google/ddpm-cifar10-32

models:
  unet:
    mode: ${roles.denoiser}
    lr: ${by_mode:${.mode},2e-5,2e-4}

data:
  resolution: 32

sample:
  per_prompt: 4
  steps: 100
