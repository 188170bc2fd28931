# @package _global_
defaults:
  - _shared
  - _self_

data:
  path: shapes:chat
task:
  max_new_tokens: 6
train:
  steps: 800
  batch_size: 32
sample:
  every: 400
checkpoint:
  every: 400
