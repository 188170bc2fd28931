"""What the fork server imports for all test ranks."""

import gc
import importlib

for module in (
    "diffusers.models.autoencoders.autoencoder_kl",
    "diffusers.models.unets.unet_2d_condition",
    "transformers.models.clip.modeling_clip",
    "transformers.models.clip.tokenization_clip",
    "torch.utils.tensorboard",
    "peft",
    "transformers.conversion_mapping",
    "trainer.cli.sample",
    "trainer.cli.train",
    "trainer.pipelines.miniature",
    "tests.support.ranks",
    "pytest",
):
    importlib.import_module(module)
gc.freeze()
