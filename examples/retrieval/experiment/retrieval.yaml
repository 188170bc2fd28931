# @package _global_
# python examples/retrieval/docstrings.py runs/docstrings
# python -m trainer --config-dir examples/retrieval +experiment=retrieval output_dir=runs/retrieval
defaults:
  - override /pipeline: none

task: {_target_: retrieval.Retrieval, query_tokens: 24, passage_tokens: 48, temperature: 2.0, scale: 20.0}

models:
  teacher:
    path: cross-encoder/ms-marco-MiniLM-L6-v2
  student:
    path: sentence-transformers/all-MiniLM-L6-v2
    mode: train
    lr: ${default_lr:3e-5}

data: {path: runs/docstrings/train.jsonl, workers: 0}
backend: {tune: false}  # it stops long before its 1000 steps
train: {steps: 1000, batch_size: 16}
schedule: {warmup_steps: 10}

validation:
  path: runs/docstrings/validation.jsonl
  every: 20
  metric: recall@1
  goal: max
  patience: 3
