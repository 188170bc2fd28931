# @package _global_
defaults:
  - _shared
  - _self_

task:
  encoder_size: 32
fsdp:
  wrap_policy: whole
models:
  encoder:  # random, so that nothing is downloaded
    path: null
    _target_: transformers.Dinov2Model
    args: {hidden_size: 48, num_hidden_layers: 2, num_attention_heads: 4, image_size: 32, patch_size: 8}
  projector:
    args: {width: 128}
    lr: ${default_lr:1e-3}
