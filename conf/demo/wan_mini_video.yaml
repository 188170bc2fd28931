# @package _global_
defaults:
  - _shared
  - _self_

data:
  path: shapes:bouncing
  cache: true
train:
  steps: 400
sample:
  every: 200
  prompts:  # neither is in the data
    - a blue circle bouncing
    - a yellow circle bouncing
checkpoint:
  every: 200
