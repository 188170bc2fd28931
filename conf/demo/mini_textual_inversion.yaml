# @package _global_
defaults:
  - _shared
  - _self_

pipeline:
  new_tokens: [<ring>]
  token_init: [circle]
  token_vectors: 2
data:
  path: shapes:subject
  default_caption: a <ring>
models:
  new_tokens:
    lr: 1e-2
sample:
  per_prompt: 6
