# @package _global_
pipeline:
  _target_: trainer.families.autoencoder.StandaloneVae
  path: stabilityai/sd-vae-ft-mse

models:
  vae:
    path: ${pipeline.path}
    mode: ${roles.autoencoder}
    lr: ${by_mode:${.mode},5e-6,1e-4}

data:
  resolution: 256
