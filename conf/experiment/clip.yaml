# @package _global_
# Train CLIP's two towers and its temperature, contrastively over the global batch.
defaults:
  - _self_
  - override /pipeline: clip_mini

task:
  _target_: trainer.tasks.clip.Contrastive
  max_logit_scale: null

train:
  batch_size: 256

schedule:
  name: cosine
  warmup_steps: 50
