# @package _global_
defaults:
  - _shared
  - _self_

data:
  path: shapes:prompts
task:
  rewards: [trainer.demo.rewards.names_a_colour, trainer.demo.rewards.names_its_colour]
  max_new_tokens: 1
  group_size: 32  # at first, one token in 90 is a colour
fsdp:
  wrap_policy: whole
train:
  steps: 300
  batch_size: 256
