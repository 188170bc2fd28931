# @package _global_
defaults:
  - ddpm
  - _self_

pipeline:
  _target_: ddpm_minilm.DdpmWithMiniLm

models:
  text_encoder:
    path: sentence-transformers/all-MiniLM-L6-v2
    # Without dropout, the result does not depend on the number of ranks.
    args: {add_pooling_layer: false, hidden_dropout_prob: 0.0, attention_probs_dropout_prob: 0.0}
    mode: ${roles.text_encoders}
    lr: ${default_lr:2e-5}
  projection:
    _target_: ddpm_minilm.zero_projection
    args: {inputs: "width_of:text_encoder", outputs: 512}
    mode: train
    lr: ${default_lr:1e-3}

sample:
  steps: 10
  guidance: 1.0
