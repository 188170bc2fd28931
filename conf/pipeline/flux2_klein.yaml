# @package _global_
defaults:
  - _language_model
  - _self_

pipeline:
  _target_: trainer.families.flux2_klein.Flux2Klein
  path: black-forest-labs/FLUX.2-klein-base-4B

sample:
  per_prompt: 1
  steps: 50
  guidance: 4.0
