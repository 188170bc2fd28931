# @package _global_
# submitit's local executor, which starts all jobs at once.
defaults:
  - override /hydra/launcher: submitit_local

hydra:
  launcher:
    timeout_min: 1440
