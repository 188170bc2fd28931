_target_: trainer.tasks.dpo.Dpo
beta: 5000.0
