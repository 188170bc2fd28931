# @package _global_
# DMD2 with its GAN term: a head on the critic's features tells the student's images from those of the data.
defaults:
  - dmd2
  - _self_

models:
  discriminator:
    _target_: trainer.tasks.networks.feature_discriminator
    args: {inputs: "width_of:denoiser", width: 512}
    mode: train
    lr: ${default_lr:1e-4}
    export: false
