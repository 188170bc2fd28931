# @package _global_
# Tune a language model on rewards. With models.language_model.mode=lora, the reference takes no memory.
defaults:
  - _self_
  - override /pipeline: lm_mini

task:
  _target_: trainer.tasks.grpo.Grpo
  rewards: []
  reward_weights: null
  group_size: 8
  max_new_tokens: 256
  temperature: 1.0
  kl_weight: 0.04
  chat: true

models:
  reference:
    copy_of: language_model

train:
  batch_size: 64
