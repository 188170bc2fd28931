# @package _global_
defaults:
  - _shared
  - _self_

data:
  path: shapes:subject
task:
  instance_prompt: a sks circle
  class_prompt: a circle
  class_images: 64
sample:
  per_prompt: 6
