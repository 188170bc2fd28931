_target_: trainer.tasks.captioning.Captioning
max_tokens: 64
