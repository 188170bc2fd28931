# @package _global_
# python -m trainer --config-dir examples/distil +experiment=distil data.path=README.md
defaults:
  - override /pipeline: none

task: {_target_: distil.Distil, length: 64, temperature: 2.0}

models:
  teacher:
    path: distilbert/distilgpt2
  student:
    _target_: transformers.GPT2LMHeadModel
    args: {n_layer: 2, n_embd: 64, n_head: 4}
    mode: train
    lr: ${default_lr:3e-3}

train: {steps: 100, batch_size: 8}
