# @package _global_
# python -m trainer --config-dir examples/reward +experiment=reward data.path=examples/reward/prompts.txt
task: {_target_: reward.Reward, label: 0, steps: 8, backprop_steps: 1, reference_weight: 0.3}

roles: {denoiser: train}

models:
  reference: {copy_of: denoiser}
  scorer:  # any module from pixels in [-1, 1] to a score for each label
    _target_: reward.Palette
    args: {colours: [[0.7, -0.6, -0.6], [-0.6, 0.4, -0.4]]}  # red, green
    export: false

train: {steps: 20, batch_size: 4}
