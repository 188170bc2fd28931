# Every key, with its default, is in trainer/config/schema.py.
defaults:
  - schema
  - _self_
  - backend: auto
  - precision: auto
  - pipeline: mini
  - experiment: null
  - optional demo: ${pipeline}_${experiment}

output_dir: runs/${now:%Y-%m-%d_%H-%M-%S}

optimizer:
  name: adamw

schedule:
  name: constant
