"""The one fp16 loss scale. Overflow is read from the global gradient norm, so all ranks and models agree on it."""

from trainer.errors import RunError


def next_loss_scale(scale: float, clean_steps: int, *, overflowed: bool, growth_interval: int) -> tuple[float, int]:
    """The new scale, and the steps since it last changed."""
    if overflowed and scale <= 1:
        raise RunError(
            "The loss or its gradients overflow fp16 even without scaling. "
            "Use precision=bf16, or models.<name>.dtype=fp32 for the model that overflows."
        )
    if overflowed:
        return scale / 2, 0
    return (scale * 2, 0) if clean_steps + 1 >= growth_interval else (scale, clean_steps + 1)
