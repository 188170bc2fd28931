# @package _global_
data:
  path: shapes:rings
train:
  steps: 200
  batch_size: 16
schedule:
  name: cosine
  warmup_steps: 10
sample:
  every: 100
checkpoint:
  every: 100
