# @package _global_
# Train the autoencoder alone to reconstruct images.
defaults:
  - /task: autoencoder
  - _self_

roles:
  autoencoder: train
