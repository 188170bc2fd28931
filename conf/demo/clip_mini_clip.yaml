# @package _global_
defaults:
  - _shared
  - _self_

data:
  path: shapes:basic
train:
  steps: 400
  batch_size: 32
