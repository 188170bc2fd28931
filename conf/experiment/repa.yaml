# @package _global_
# Train the denoiser, and align its inner features with those of a frozen vision encoder.
defaults:
  - /task: repa
  - _self_

roles:
  denoiser: train
models:
  encoder:
    path: facebook/dinov2-base
    export: false
  projector:
    _target_: trainer.tasks.networks.feature_projector
    args: {inputs: "width_of:denoiser", outputs: "width_of:encoder", width: 2048}
    mode: train
    lr: ${default_lr:1e-4}
