# @package _global_
# What the Stable Diffusion 1 and 2 families share: their models, and the role that each plays.
pipeline:
  _target_: trainer.pipelines.stable_diffusion.StableDiffusion

models:
  unet:
    mode: ${roles.denoiser}
    lr: 1e-5
  text_encoder:
    mode: ${roles.text_encoders}
    lr: 3e-6
  vae:
    mode: ${roles.autoencoder}
    lr: 5e-6
