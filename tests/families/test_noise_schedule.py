"""The noise schedules against the stock schedulers."""

import math

import diffusers
import pytest
import torch
from diffusers import DDIMScheduler, EDMEulerScheduler, FlowMatchEulerDiscreteScheduler
from diffusers.training_utils import compute_snr

from trainer.errors import InputError
from trainer.families.noise_schedule import DdpmSchedule, FlowSchedule, schedule_for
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


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
def test_edm(prediction):
    stock = EDMEulerScheduler(prediction_type=prediction, sigma_data=0.7)
    timesteps, sigmas = stock.timesteps[[100, 400, 700]], stock.sigmas[[100, 400, 700]].view(-1, 1, 1, 1)
    noisy = stock.add_noise(LATENTS, NOISE, timesteps)
    # The raw output that the stock scheduler would turn into the latents.
    at_zero, at_one = (stock.precondition_outputs(noisy, output, sigmas) for output in (0, 1))
    target = (LATENTS - at_zero) / (at_one - at_zero)
    assert_consistent(schedule_for(stock), timesteps, stock.precondition_inputs(noisy, sigmas), target)


@pytest.mark.parametrize("sampler", ["DDIM", "EulerDiscrete", "DPMSolverMultistep", "PNDM"])
@pytest.mark.parametrize(("prediction", "last_weight"), [("v_prediction", 0), ("epsilon", 1)])
def test_min_snr_down_to_zero_snr(sampler, prediction, last_weight):
    """PNDM has no such option, but keeps it in its config."""
    stock = diffusers.DDPMScheduler(prediction_type=prediction, rescale_betas_zero_snr=True)
    schedule = schedule_for(getattr(diffusers, f"{sampler}Scheduler").from_config(stock.config))
    assert torch.equal(schedule.alphas_cumprod, stock.alphas_cumprod)
    snr = compute_snr(stock, torch.tensor([5, 500, 998]))
    wanted = snr.clamp(max=5) / (snr + (prediction == "v_prediction"))
    weights = [schedule.min_snr_weight(timestep, 5) for timestep in (5, 500, 998, 999)]
    assert weights == pytest.approx([*wanted.tolist(), last_weight], rel=1e-3)


def test_betas_that_a_config_leaves_out_are_those_of_its_own_class():
    stock = diffusers.LCMScheduler()
    assert torch.equal(schedule_for(stock).alphas_cumprod, stock.alphas_cumprod)


@pytest.mark.parametrize("kind", ["exponential", "linear"])
def test_the_dynamic_shift_is_the_samplers(kind):
    stock = FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, time_shift_type=kind)
    schedule, shape = schedule_for(stock), (4, 64, 32)
    unshifted = 1 / (1 + math.exp(-Draws(0).normal("timestep", ())))
    stock.set_timesteps(sigmas=[unshifted], **schedule.sampler_options(shape, 1))
    torch.testing.assert_close(schedule.draw(Draws(0), shape)["timestep"], stock.timesteps[0])


@pytest.mark.parametrize(
    ("sampler", "options", "reason"),
    [
        ("CMStochasticIterative", {}, "CMStochasticIterativeScheduler, whose noise levels"),
        ("DDIM", {"prediction_type": "sample"}, 'prediction_type="sample"'),
        ("UniPCMultistep", {"use_flow_sigmas": True}, "use_flow_sigmas=true"),
        ("EulerDiscrete", {"timestep_type": "continuous"}, "timestep_type"),
        ("FlowMatchEulerDiscrete", {"invert_sigmas": True}, "invert_sigmas"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(sampler, options, reason):
    with pytest.raises(InputError, match=reason):
        schedule_for(getattr(diffusers, f"{sampler}Scheduler")(**options))


def drawn_timesteps(schedule, count):
    return torch.stack([schedule.draw(Draws(index), SHAPE)["timestep"] for index in range(count)])


def test_a_range_of_discrete_levels_has_its_first_and_not_its_last():
    assert set(drawn_timesteps(DdpmSchedule(DDIMScheduler()).between(10, 14), 50).tolist()) == {10, 11, 12, 13}
    assert set(drawn_timesteps(DdpmSchedule(DDIMScheduler()).between(998, None), 50).tolist()) == {998, 999}
    stock = EDMEulerScheduler()
    assert torch.equal(drawn_timesteps(schedule_for(stock).between(1, 4), 50).unique(), stock.timesteps.flip(0)[1:4])


def test_a_range_of_a_flow_keeps_the_shape_of_its_distribution():
    whole = FlowSchedule(FlowMatchEulerDiscreteScheduler(shift=3.0))
    levels = torch.randn(400_000, generator=torch.Generator().manual_seed(0)).sigmoid()
    plain, deciles = 3000 * levels / (1 + 2 * levels), torch.linspace(0.1, 0.9, 9)
    wanted = plain[(plain >= 200) & (plain < 700)].quantile(deciles)
    torch.testing.assert_close(
        drawn_timesteps(whole.between(200, 700), 2000).quantile(deciles), wanted, atol=15, rtol=0
    )
    assert drawn_timesteps(whole, 50).max() > 700
    for low, high in ((0, 1), (1, 2), (999, 1000)):  # far out in the tails
        found = drawn_timesteps(FlowSchedule(FlowMatchEulerDiscreteScheduler(shift=20.0)).between(low, high), 50)
        assert low <= found.min() < found.max() <= high
