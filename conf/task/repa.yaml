defaults:
  - diffusion
  - _self_

_target_: trainer.tasks.repa.Repa
alignment_weight: 0.5
layer: null
encoder_size: 224
encoder_mean: null
encoder_std: null
