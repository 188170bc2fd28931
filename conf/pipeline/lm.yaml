# @package _global_
pipeline:
  _target_: trainer.families.language_model.LanguageModel

models:
  language_model:
    path: HuggingFaceTB/SmolLM2-135M-Instruct
    mode: train
    lr: ${by_mode:${.mode},3e-6,3e-5}
