from trainer.families.base import Pipeline

ListedModels = Pipeline
