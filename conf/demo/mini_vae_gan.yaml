# @package _global_
defaults:
  - _shared
  - _self_

task:
  adversarial_weight: 0.005
  adversarial_from: 30
models:
  discriminator:
    args: {width: 16, layers: 2}
    lr: ${default_lr:4e-4}
