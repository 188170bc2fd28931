# @package _global_
defaults:
  - _language_model
  - _self_

pipeline:
  _target_: trainer.families.z_image.ZImage
  path: Tongyi-MAI/Z-Image

sample:
  per_prompt: 1
  steps: 50
  guidance: 4.0
