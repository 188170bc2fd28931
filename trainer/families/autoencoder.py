"""A VAE that is in no pipeline."""

from typing import ClassVar

from trainer.errors import InputError
from trainer.families.base import Pipeline
from trainer.families.codec import Codec
from trainer.families.components import VAE_TRAITS
from trainer.families.latent_diffusion import LatentDiffusion
from trainer.models.pretrained import DiffusersSpec


class StandaloneVae(Pipeline):
    description = "a diffusion family, such as pipeline=sd15, or pipeline=autoencoder"
    traits: ClassVar = {"vae": VAE_TRAITS}
    options = ("path",)  # the default of `models.vae.path`

    def finish_open(self) -> None:
        spec = self.bases["vae"]
        if not (isinstance(spec, DiffusersSpec) and spec.class_name == "AutoencoderKL"):
            raise InputError(
                f"pipeline=autoencoder trains an AutoencoderKL, and {spec.origin} is not one. "
                "Train another kind of VAE under its family's pipeline=."
            )
        self.codec = Codec(spec.config, Codec.downscale_of(spec.config), self.caches)

    @classmethod
    def accepts(cls, pipeline: Pipeline) -> bool:
        """A diffusion family has a `codec` too."""
        return super().accepts(pipeline) or LatentDiffusion.accepts(pipeline)

    @property
    def size_multiple(self) -> int:
        return self.codec.downscale
