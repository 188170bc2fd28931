# @package _global_
defaults:
  - _shared
  - _self_

pipeline:
  new_tokens: [<toy>]
  token_init: [circle]
  token_vectors: 2
data:
  path: shapes:toy
models:
  new_tokens:
    lr: ${default_lr:1e-2}
train:
  steps: 100
sample:
  per_prompt: 6
