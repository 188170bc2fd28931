# @package _global_
pipeline:
  _target_: trainer.families.chat.ChatModel

models:
  vlm:
    path: HuggingFaceTB/SmolVLM-256M-Instruct
    mode: train
    lr: ${by_mode:${.mode},2e-5,2e-4}
