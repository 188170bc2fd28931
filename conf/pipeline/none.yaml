# For a task of your own: each model is what its `path` or `_target_` says.
_target_: trainer.families.base.Pipeline
