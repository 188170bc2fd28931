# Every key, with its default, is in trainer/config/schema.py. `experiment` is left out so that +experiment= works.
defaults:
  - schema
  - _self_
  - backend: auto
  - precision: auto
  - pipeline: mini

output_dir: runs/${now:%Y-%m-%d_%H-%M-%S}

optimizer:
  name: adamw

schedule:
  name: constant
