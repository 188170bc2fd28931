# @package _global_
defaults:
  - _shared
  - _self_

data:
  path: shapes:bouncing
  cache: true
train:
  steps: 600
sample:
  every: 300
  prompts:  # neither is in the data
    - a blue circle bouncing
    - a green circle bouncing
checkpoint:
  every: 300
