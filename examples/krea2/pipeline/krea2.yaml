# @package _global_
# python -m trainer plan --config-dir examples/krea2 +experiment=sd_unet_te pipeline=krea2
defaults:
  - _language_model
  - _self_

pipeline:
  _target_: krea2.Krea2
  path: krea/Krea-2-Raw

sample:
  per_prompt: 1
  steps: 28
  guidance: 4.5
