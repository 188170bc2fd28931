# @package _global_
defaults:
  - _shared
  - _self_

train:
  steps: 250
