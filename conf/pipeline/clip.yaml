# @package _global_
pipeline:
  _target_: trainer.families.clip.Clip

models:
  clip:
    path: openai/clip-vit-base-patch32
    mode: train
    lr: ${by_mode:${.mode},1e-5,1e-4}
    parts:
      temperature: {match: ["logit_*"], mode: train, weight_decay: 0}

data:
  resolution: 224
