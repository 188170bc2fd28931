"""The bundled miniature: Stable Diffusion's own classes, small enough to train on a laptop."""

from trainer.errors import InputError
from trainer.families.base import DEMO_MODELS
from trainer.families.stable_diffusion import StableDiffusion

BUNDLED = DEMO_MODELS / "pipeline"
_LARGEST_MINIATURE = 200_000_000  # denoiser parameters; the smallest distilled Stable Diffusion has over 300 million


class Miniature(StableDiffusion):
    def finish_open(self) -> None:
        super().finish_open()
        if self.specs["unet"].weights.numel() > _LARGEST_MINIATURE:
            raise InputError(
                f"{self.specs['unet'].origin} is a real model, and the learning rates, resolution and data of "
                "pipeline=mini would ruin it. Add pipeline=sd15 or pipeline=sd21."
            )

    def path(self) -> str:
        return self.config.pipeline.path or str(BUNDLED)

    def notice(self) -> str | None:
        if self.config.pipeline.path:
            return None
        return (
            "This is the demo: a miniature Stable Diffusion that draws 32-pixel shapes. For a real model, add\n"
            "pipeline= and your own data.path to the experiment, as in\n"
            "  python -m trainer +experiment=sd_unet_te pipeline=sd15 data.path=<folder of captioned images>"
        )
