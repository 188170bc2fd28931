defaults:
  - diffusion
  - _self_

_target_: trainer.tasks.dreambooth.DreamBooth
instance_prompt: null
class_prompt: null
class_images: 200
class_path: null
prior_weight: 1.0
