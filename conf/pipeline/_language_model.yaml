# @package _global_
# What the families share whose text encoder is a language model: their models, and the role that each plays.
pipeline:
  prompt_tokens: 512

models:
  transformer:
    mode: ${roles.denoiser}
    lr: ${by_mode:${.mode},1e-5,1e-4}
  text_encoder:
    mode: ${roles.text_encoders}
    lr: ${by_mode:${.mode},1e-6,5e-5}
  vae:
    mode: ${roles.autoencoder}
    lr: ${by_mode:${.mode},5e-6,1e-4}

data:
  resolution: 1024
