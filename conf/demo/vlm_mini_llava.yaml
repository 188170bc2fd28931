# @package _global_
defaults:
  - _shared
  - _self_

data:
  path: shapes:basic
task:
  max_tokens: 6
train:
  steps: 400
  batch_size: 32
