defaults:
  - diffusion
  - _self_

_target_: trainer.tasks.controlnet.ControlNet
