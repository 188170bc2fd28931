# @package _global_
# A blank for a task of your own: set task._target_, and add each model under `models`.
defaults:
  - override /pipeline: none

task:
  _target_: ???
