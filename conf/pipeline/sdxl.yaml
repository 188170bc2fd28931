# @package _global_
pipeline:
  _target_: trainer.families.sdxl.Sdxl
  path: stabilityai/stable-diffusion-xl-base-1.0

models:
  unet:
    mode: ${roles.denoiser}
    lr: ${by_mode:${.mode},1e-5,1e-4}
  text_encoder:
    mode: ${roles.text_encoders}
    lr: ${by_mode:${.mode},3e-6,5e-5}
  text_encoder_2:
    mode: ${roles.text_encoders}
    lr: ${by_mode:${.mode},3e-6,5e-5}
  vae:
    mode: ${roles.autoencoder}
    lr: ${by_mode:${.mode},5e-6,1e-4}

data:
  resolution: 1024

sample:
  guidance: 5.0
