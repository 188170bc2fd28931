# @package _global_
# Teach an image-text-to-text model the answers of conversations.
defaults:
  - _self_
  - override /pipeline: chat_mini

task:
  _target_: trainer.tasks.vlm_chat.Chat
  max_tokens: null
  max_new_tokens: 32
  ignore_fields: []

schedule:
  name: cosine
  warmup_steps: 10
