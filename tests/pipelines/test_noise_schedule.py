"""The noise schedules against the stock schedulers."""

import pytest
import torch
from diffusers import DDIMScheduler, FlowMatchEulerDiscreteScheduler

from trainer.pipelines.noise_schedule import DdpmSchedule, FlowSchedule
from trainer.seeding import Draws

SHAPE = (4, 2, 2)
LATENTS, NOISE = torch.randn(2, 3, *SHAPE, generator=torch.Generator().manual_seed(0))


def assert_consistent(schedule, timesteps, noisy, target):
    """`noisy` and `target` are the stock scheduler's."""
    close = {"atol": 1e-4, "rtol": 1e-4}
    torch.testing.assert_close(schedule.add_noise(LATENTS, NOISE, timesteps), noisy, **close)
    torch.testing.assert_close(schedule.target(LATENTS, NOISE, timesteps), target, **close)
    torch.testing.assert_close(schedule.clean_latents(target, noisy, timesteps), LATENTS, **close)
    torch.testing.assert_close(schedule.predicted_noise(target, noisy, timesteps), NOISE, **close)
    rows = [schedule.draw(Draws(index), SHAPE) for index in range(3)]
    drawn = {key: torch.stack([row[key] for row in rows]) for key in rows[0]}
    for key, value in schedule.at(drawn["timestep"]).items():
        torch.testing.assert_close(value, drawn[key], **close)


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
def test_noise_and_v_prediction(prediction):
    stock, timesteps = DDIMScheduler(prediction_type=prediction), torch.tensor([10, 400, 900])
    target = NOISE if prediction == "epsilon" else stock.get_velocity(LATENTS, NOISE, timesteps)
    assert_consistent(DdpmSchedule(stock), timesteps, stock.add_noise(LATENTS, NOISE, timesteps), target)


def test_flow_prediction():
    stock = FlowMatchEulerDiscreteScheduler(shift=3.0)
    timesteps = stock.timesteps[[0, 400, 900]]
    assert_consistent(FlowSchedule(stock), timesteps, stock.scale_noise(LATENTS, timesteps, NOISE), NOISE - LATENTS)
