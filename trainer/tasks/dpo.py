"""Wallace et al. 2023, "Diffusion Model Alignment Using Direct Preference Optimization".

The family's denoiser learns to denoise the chosen image of a pair better, and the rejected one worse, than its frozen
reference does.
"""

from dataclasses import dataclass

import torch
from torch.nn.functional import logsigmoid

from trainer import Batch, Composite, Draws, Example, InputError, Metric, Phase, TextToImage, bounded, mean_per_sample


@dataclass
class Dpo(TextToImage):
    beta: float = bounded(5000.0, above=0)

    def finish_setup(self) -> None:
        super().finish_setup()
        if not self.config.data.pairs:
            raise InputError("DPO trains on preference pairs. Set data.pairs=true.")
        if self.pipeline.edits_images:
            raise InputError("DPO does not apply to a family that edits images: a pair has no place for the source.")
        if self.pipeline.inpaints:
            raise InputError("DPO does not apply to inpainting: a pair has no place for the mask that both fill.")
        self.schedule = self.pipeline.noise_schedule
        if self.pipeline.experts:
            self.schedule, *others = self.pipeline.expert_schedules(self.schedule).values()
            if others:
                raise InputError(
                    "DPO holds one denoiser to its reference. Train the experts in two runs, with "
                    f"{' and then '.join(f'models.{name}.mode=frozen' for name in self.pipeline.denoisers)}."
                )

    def phases(self) -> list[Phase]:
        return [Phase("preference", (self.pipeline.denoiser,))]

    def prepare(self, example: Example, draws: Draws) -> Batch:
        """The two images share their noise and timestep, so that only the images make the difference."""
        shape = self.pipeline.codec.shape_of(example)
        shared = self.schedule.draw(draws, shape) | {"noise": draws.normal("noise", shape)}
        chosen, rejected = (
            shared | self.image_inputs(each, draws) | self.prompt_inputs(each) for each in (example, example.rejected)
        )
        return {f"pair/{key}": torch.stack([chosen[key], rejected[key]]) for key in chosen}

    def loss(self, models: Composite, batch: Batch, phase: str) -> dict[str, torch.Tensor | Metric]:
        both = {key.removeprefix("pair/"): rows.flatten(0, 1) for key, rows in batch.items() if key.startswith("pair/")}
        schedule = self.pipeline.noise_schedule
        latents, prompts = self.latents(models, both), self.prompts(models, both)
        noisy, target = schedule.add_noise(latents, both["noise"], both), schedule.target(latents, both["noise"], both)

        def errors(model: str) -> torch.Tensor:
            prediction = self.pipeline.denoise(models, noisy, both["timestep"], prompts, model)
            return mean_per_sample(self.pipeline.generated(prediction - target) ** 2).unflatten(0, (-1, 2))

        with torch.no_grad():
            before = errors("reference")
        now = errors(self.pipeline.denoiser)
        gain_on_chosen, gain_on_rejected = (before - now).unbind(1)
        margin = gain_on_chosen - gain_on_rejected
        return {
            "preference": -logsigmoid(self.beta / 2 * margin),
            "accuracy": Metric((margin.sign() + 1) / 2),
            "denoising": Metric(now[:, 0]),
        }
