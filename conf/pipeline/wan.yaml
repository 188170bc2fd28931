# @package _global_
pipeline:
  _target_: trainer.families.wan.Wan
  path: Wan-AI/Wan2.2-T2V-A14B-Diffusers
  t5_tokens: 512

models:  # a pipeline that has no transformer_2 or no image_encoder runs without
  transformer:
    mode: ${roles.denoiser}
    lr: ${by_mode:${.mode},1e-5,1e-4}
  transformer_2:
    mode: ${roles.denoiser}
    lr: ${by_mode:${.mode},1e-5,1e-4}
  text_encoder:
    mode: ${roles.text_encoders}
    lr: ${by_mode:${.mode},1e-6,5e-5}
  image_encoder:
    mode: frozen
  vae:
    mode: ${roles.autoencoder}
    lr: ${by_mode:${.mode},5e-6,1e-4}
    activation_checkpointing: false

data:
  resolution: 640  # the area of 480p
  frames: 33

sample:
  per_prompt: 1
  steps: 30
  guidance: 4.0
