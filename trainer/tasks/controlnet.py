"""ControlNet (Zhang et al. 2023): a copy of half the UNet learns to steer it by a conditioning image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from PIL import Image

from trainer.data.example import Example
from trainer.data.image_dataset import ImageDataset
from trainer.data.images import to_images
from trainer.data.loader import Batch
from trainer.errors import InputError
from trainer.seeding import Draws
from trainer.sharding.composite import Composite
from trainer.tasks.base import SampleRequest
from trainer.tasks.diffusion import Diffusion


@dataclass
class ControlNet(Diffusion):
    needs_conditioning = True

    def finish_setup(self) -> None:
        super().finish_setup()
        if self.pipeline.inpaints:
            raise InputError("A ControlNet is not given a mask. Train it on the model that this one was made from.")
        if self.config.sample.size:
            raise InputError("sample.size does not apply: each sample has the size of its conditioning image.")
        if type(self).denoise is ControlNet.denoise:
            self.pipeline.check_model_configs()

    def prepare(self, example: Example, draws: Draws) -> Batch:
        return super().prepare(example, draws) | {"conditioning": example.conditioning}

    def denoise(
        self, models: Composite, noisy: torch.Tensor, timesteps: torch.Tensor, prompts: Batch, batch: Batch
    ) -> torch.Tensor:
        condition = (batch["conditioning"] + 1) / 2
        down, middle = models["controlnet"](noisy, timesteps, controlnet_cond=condition, **prompts, return_dict=False)
        dtype = models.compute_dtypes["unet"]
        steering = {
            "down_block_additional_residuals": [d.to(dtype) for d in down],
            "mid_block_additional_residual": middle,
        }
        return self.pipeline.denoise(models, noisy, timesteps, prompts | steering)

    def sample_requests(self, dataset: ImageDataset | None) -> list[SampleRequest]:
        return [replace(request, input=request.input.conditioning) for request in self.conditioned_requests(dataset)]

    def sample(self, models: Composite, requests: Sequence[SampleRequest]) -> list[Image.Image]:
        conditions = torch.stack([request.input for request in requests])
        return to_images(torch.cat([conditions, self._steered(models, requests, conditions)], dim=2))

    def images_to_score(self, models: Composite, requests: Sequence[SampleRequest]) -> list[Image.Image]:
        conditions = torch.stack([request.input.conditioning for request in requests])
        return to_images(self._steered(models, requests, conditions))

    def _steered(self, models: Composite, requests: Sequence[SampleRequest], conditions: torch.Tensor) -> torch.Tensor:
        return self.pipeline.generate(
            models,
            [request.label for request in requests],
            [request.seed for request in requests],
            self.denoise,
            {"conditioning": conditions},
            (conditions.shape[3], conditions.shape[2]),
        )
