# @package _global_
# A demo is named <pipeline>_<experiment> and applies to that pair alone, so a real model never inherits it.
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
