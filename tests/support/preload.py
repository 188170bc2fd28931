"""What the fork server does once, so that no test rank has to."""

import gc
import importlib
import pkgutil

from diffusers import PNDMScheduler
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from trainer import families, tasks

for module in (
    "diffusers.models.autoencoders.autoencoder_kl",
    "diffusers.models.controlnets.controlnet",
    "diffusers.models.unets.unet_2d_condition",
    "transformers.models.clip.modeling_clip",
    "transformers.models.clip.tokenization_clip",
    "transformers.models.llama.modeling_llama",
    "torch.utils.serialization",
    "torch.utils.tensorboard",
    "peft",
    "trainer.cli.api",
    "trainer.cli.checks",
    "trainer.cli.sample",
    "trainer.cli.train",
    *(
        found.name
        for package in (families, tasks)
        for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    ),
    "tests.support.faults",
    "tests.support.ranks",
    "tests.support.toys",
    "pytest",
):
    importlib.import_module(module)
PNDMScheduler._get_compatibles()  # imports every scheduler
get_checkpoint_conversion_mapping("clip")  # the first call compiles the patterns of every architecture
gc.freeze()
