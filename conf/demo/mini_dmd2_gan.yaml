# @package _global_
defaults:
  - mini_dmd2
  - _self_

models:
  discriminator:
    args: {width: 32}
    lr: ${default_lr:3e-4}
