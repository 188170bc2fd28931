"""What the fork server does once, so that no test rank has to.

No job runs here, so each rank finds the trainer in the state that a new process would.
"""

import contextlib
import ctypes
import gc
import importlib
import pkgutil
import sys
from pathlib import Path

MODULES = (
    "diffusers.models.autoencoders.autoencoder_kl",
    "diffusers.models.controlnets.controlnet",
    "diffusers.models.unets.unet_2d_condition",
    "transformers.models.clip.modeling_clip",
    "transformers.models.clip.tokenization_clip",
    "transformers.models.llama.modeling_llama",
    "torch._inductor.compile_fx",
    "torch.profiler",
    "torch.utils.serialization",
    "tensorboard.compat.proto.event_pb2",
    "multiprocessing.popen_fork",
    "peft",
    "pytest",
    "tests.support.estimates",
    "tests.support.faults",
    "tests.support.ranks",
    "tests.support.toys",
)
OF_EXTRAS = (
    *("s3fs", "aiobotocore.client", "aiobotocore.session", "fsspec.implementations.http"),
    *("pyarrow.dataset", "pyarrow.json", "pandas", "torchmetrics"),
)
PACKAGES = ("cli", "data", "demo", "export", "families", "models", "own_loop", "planning", "tasks", "training")


def import_modules():
    for name in MODULES:
        importlib.import_module(name)
    for name in OF_EXTRAS:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    for module in pkgutil.walk_packages(importlib.import_module("trainer").__path__, "trainer."):
        if module.name.split(".")[1] in PACKAGES and not module.name.endswith("__main__"):
            importlib.import_module(module.name)


def fill_caches():
    """Of the libraries, on their first calls."""
    import torch
    from diffusers import PNDMScheduler
    from torch._subclasses import FakeTensorMode
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    PNDMScheduler._get_compatibles()  # imports every scheduler
    get_checkpoint_conversion_mapping("clip")  # compiles the patterns of every architecture
    with FakeTensorMode():  # in which DTensor works out shapes
        torch.empty_like(torch.empty(2, 2).detach())
    torch.empty_like(torch.empty(2, 2, device="meta").normal_().uniform_())


def use_huge_pages():
    """A fork then copies, and an exit frees, a page table entry for each 2 MB, and not for each 4 kB.

    Linux has this since 6.1. Where the call fails, the tests only take longer.
    """
    madvise, collapse = ctypes.CDLL(None).madvise, 25
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, permissions, _, _, inode, *_ = line.split()
        start, end = (int(address, 16) for address in addresses.split("-"))
        if permissions == "rw-p" and inode == "0":
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), collapse)


gc.disable()
import_modules()
fill_caches()
gc.freeze()
gc.enable()
if sys.platform == "linux":
    use_huge_pages()
