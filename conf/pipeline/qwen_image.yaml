# @package _global_
defaults:
  - _language_model
  - _self_

pipeline:
  _target_: trainer.families.qwen_image.QwenImage
  path: Qwen/Qwen-Image

sample:
  per_prompt: 1
  steps: 50
  guidance: 4.0
