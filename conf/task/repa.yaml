defaults:
  - diffusion
  - _self_

_target_: trainer.tasks.repa.Repa
alignment_weight: 0.5
layer: null
encoder_size: 224
encoder_mean: [0.485, 0.456, 0.406]
encoder_std: [0.229, 0.224, 0.225]
