# @package _global_
defaults:
  - _language_model
  - _self_

pipeline:
  _target_: trainer.families.qwen_image_edit.QwenImageEdit
  path: Qwen/Qwen-Image-Edit-2509

sample:
  per_prompt: 1
  steps: 40
  guidance: 4.0
