# @package _global_
defaults:
  - _shared
  - _self_

fsdp:
  min_params: 15000
train:
  steps: 100
