"""The precision policy that all models share, resolved to dtypes for each."""

from dataclasses import dataclass

import torch

from trainer.sharding.settings import ModelSharding, PrecisionConfig

TORCH_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclass(frozen=True)
class Dtypes:
    compute: str
    storage: str
    reduce: str


def resolve_dtypes(
    policy: PrecisionConfig, model: ModelSharding, *, device_default: str, overflows_in_fp16: bool, checkpointed: bool
) -> Dtypes:
    """`checkpointed` models keep master weights, whatever their files hold, so no gradient is ever stored in fp16."""
    shared = device_default if policy.compute == "auto" else policy.compute
    compute = model.dtype or ("fp32" if shared == "fp16" and overflows_in_fp16 else shared)
    master = "fp32" if model.ema_of else policy.master  # an EMA's steps are too small for half precision
    return Dtypes(compute, storage=master if checkpointed else compute, reduce=policy.reduce)
