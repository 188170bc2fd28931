# @package _global_
pipeline:
  _target_: trainer.families.sd3.Sd3
  path: stabilityai/stable-diffusion-3.5-medium
  t5_tokens: 256

models:
  transformer:
    mode: ${roles.denoiser}
    lr: ${by_mode:${.mode},1e-5,1e-4}
  text_encoder:
    mode: ${roles.text_encoders}
    lr: ${by_mode:${.mode},3e-6,5e-5}
  text_encoder_2:
    mode: ${roles.text_encoders}
    lr: ${by_mode:${.mode},3e-6,5e-5}
  text_encoder_3:
    mode: ${roles.text_encoders}
    lr: ${by_mode:${.mode},1e-6,5e-5}
  vae:
    mode: ${roles.autoencoder}
    lr: ${by_mode:${.mode},5e-6,1e-4}

data:
  resolution: 1024

sample:
  per_prompt: 1
  steps: 28
  guidance: 4.5
