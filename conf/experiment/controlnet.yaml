# @package _global_
# Train a ControlNet that starts from the UNet. Add roles.text_encoders=train to train those too.
defaults:
  - /task: controlnet
  - _self_

models:
  controlnet:
    mode: train
    lr: ${default_lr:1e-5}
