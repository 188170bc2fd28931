# @package _global_
# Train the autoencoder alone to reconstruct pictures.
defaults:
  - /task: autoencoder
  - _self_

roles:
  autoencoder: train
