# @package _global_
# Distil the denoiser into a student of a few steps. With roles.denoiser=lora, all three roles share one base.
defaults:
  - /task: dmd2
  - _self_

roles:
  denoiser: train
pipeline:
  few_step: true
sample:
  steps: ${task.steps}
models:
  teacher:
    copy_of: denoiser
  critic:
    copy_of: denoiser
    mode: ${roles.denoiser}
    lr: ${by_mode:${.mode},1e-5,1e-4}
    export: false
