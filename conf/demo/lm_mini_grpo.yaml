# @package _global_
defaults:
  - _shared
  - _self_

data:
  path: shapes:prompts
task:
  rewards: [trainer.demo.rewards.names_a_colour, trainer.demo.rewards.names_its_colour]
  max_new_tokens: 4
fsdp:
  wrap_policy: whole
train:
  batch_size: 128
