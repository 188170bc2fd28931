# @package _global_
# Train the autoencoder against a patch discriminator.
defaults:
  - /task: vae_gan
  - _self_

roles:
  autoencoder: train
optimizer:
  betas: [0.5, 0.9]
models:
  discriminator:
    _target_: trainer.tasks.networks.patch_discriminator
    args: {width: 64, layers: 3}
    mode: train
    lr: ${default_lr:1e-4}
