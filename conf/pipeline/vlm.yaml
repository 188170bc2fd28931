# @package _global_
pipeline:
  _target_: trainer.families.vision_language.VisionLanguage

models:
  vision_tower:
    path: facebook/dinov2-small
    lr: ${default_lr:2e-6}
  language_model:
    path: HuggingFaceTB/SmolLM2-135M-Instruct
    mode: train
    lr: ${by_mode:${.mode},2e-5,2e-4}
  projector:
    _target_: trainer.tasks.networks.projector
    mode: train
    lr: ${default_lr:1e-3}
  encoder:
    _target_: trainer.tasks.networks.transformer_encoder
    args: {layers: 2}
    mode: train
    lr: ${default_lr:1e-4}

data:
  resolution: 224
