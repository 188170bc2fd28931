# @package _global_
# Tune the denoiser on rewards that need no gradient. With roles.denoiser=lora, all three roles share one base.
task:
  _target_: trainer.tasks.nft.Nft
  rewards: []
  reward_weights: null
  group_size: 8
  steps: 10
  guidance: 1.0
  timesteps: 1
  beta: 1.0
  max_advantage: 5.0
  kl_weight: 1e-4

roles:
  denoiser: train
models:
  old:
    ema_of: denoiser
    ema: 0.5
    export: false
  reference:
    copy_of: denoiser

train:
  batch_size: 64
sample:
  guidance: ${task.guidance}
