# @package _global_
# Teach a language model to caption images through a frozen vision tower.
defaults:
  - /task: captioning
  - _self_
  - override /pipeline: vlm_mini

schedule:
  name: cosine
  warmup_steps: 10
