# @package _global_
# What the Stable Diffusion 1 and 2 families share: their models, and the role that each plays.
pipeline:
  _target_: trainer.families.stable_diffusion.StableDiffusion

models:
  unet:
    mode: ${roles.denoiser}
    lr: ${by_mode:${.mode},1e-5,1e-4}
  text_encoder:
    mode: ${roles.text_encoders}
    lr: ${by_mode:${.mode},3e-6,5e-5}
  vae:
    mode: ${roles.autoencoder}
    lr: ${by_mode:${.mode},5e-6,1e-4}
