# @package _global_
# Consistency distillation. With roles.denoiser=lora it trains an LCM-LoRA.
defaults:
  - /task: lcm
  - _self_

roles:
  denoiser: train
pipeline:
  few_step: true
sample:
  steps: 4
models:
  teacher:
    copy_of: denoiser
  target:
    ema_of: denoiser
    ema: 0.95
    export: false
