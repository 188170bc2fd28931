"""The table of docs/small-cards.md, and what `plan --budget` offers, at the real architectures."""

import math
import re

import pytest

from tests.planning.test_planning import planned
from tests.support.marks import wide
from tests.support.ranks import command, config_of
from tests.test_docs import TEXT, command_with
from trainer.planning.planner import DoesNotFit, Workload, open_planner, room_for_tensors

PAGE = "small-cards.md"
EXAMPLE = "pipeline=flux", "roles.denoiser=lora"
COMMAND = [word for word in command_with(PAGE, "data.path=photos") if word not in (*EXAMPLE, "data.path=photos")]
ROWS = {
    f"{job} on {card}": (int(card), int(host or 0), settings.split())
    for job, card, host, settings in re.findall(
        r"^\| ([^|]+) \| (\d+) GB \| (?:(\d+) GB )?\| `(.*)` \|$", TEXT[PAGE], re.M
    )
}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("row", [row if row == "Flux LoRA on 8" else wide(row) for row in ROWS])
def test_the_defaults_fit_the_card_with_the_stated_host_memory(row, capsys):
    card, host, settings = ROWS[row]
    plan = planned(capsys, *COMMAND, *settings, f"backend.memory_gb={card}")
    assert plan["fits"]
    assert {"training", "caching vae", "caching text_encoder", "sampling"} <= plan["phases"].keys()
    assert max(plan["phases"].values()) <= room_for_tensors(card * 1e9)
    assert math.ceil(plan["offloaded"] / 1e9) == host
    if "transformer_2" in plan["models"]:  # the expert that waits has no more of the card than the one that computes
        first, second = (len(plan["models"][name]["streamed"]) for name in ("transformer", "transformer_2"))
        assert abs(first - second) <= 1


@pytest.mark.wide
@pytest.mark.timeout(900)
def test_a_budget_offers_streaming_and_then_quantisation(capsys):
    plan = planned(capsys, *COMMAND, *EXAMPLE, "--budget=12GB")
    assert "models.transformer.offload=true" in plan["overrides"]
    assert not any("quantize" in override for override in plan["overrides"])
    int8, nf4 = plan["offers"]
    assert nf4["settings"] == ["models.transformer.quantize=nf4"]
    assert plan["offloaded"] > int8["offloaded"] > nf4["offloaded"] == 0
    again = planned(capsys, *COMMAND, *EXAMPLE, *nf4["settings"], *nf4["overrides"])
    assert again["peak"] == pytest.approx(nf4["peak"], rel=1e-3)


@pytest.mark.wide
def test_streamed_weights_take_their_own_size_of_the_host(capsys):
    """FSDP's offload, which several devices still use, pins each tensor in a power of two."""
    job = *COMMAND, "pipeline=qwen_image", "roles.denoiser=lora", "data.resolution=256", "sample.every=0"
    job = *job, "models.transformer.offload=true", "--caption-tokens=30"
    assert planned(capsys, *job)["offloaded"] == pytest.approx(40.9e9, rel=0.01)
    assert 2 * planned(capsys, *job, "devices=2")["offloaded"] == pytest.approx(64.6e9, rel=0.03)


TINY = "+experiment=sd_unet_te", "devices=1", "train.batch_size=1", "roles.text_encoders=frozen", "sample.every=0"


def test_a_budget_offers_smaller_optimizers_and_keeps_what_was_given(capsys):
    plan = planned(capsys, *TINY, "--budget=1GB")
    peaks = [plan["peak"], *(offer["peak"] for offer in plan["offers"] if "optimizer" in offer["settings"][0])]
    assert len(peaks) == 5
    assert peaks[0] > peaks[2] > peaks[3] > peaks[4], "Adafactor, bf16 weights, and the step in the backward pass"
    command("plan", *TINY, "--budget=1GB", "precision.master=fp32")
    offers = capsys.readouterr().out.partition("These change the result:")[2]
    assert "optimizer.name=adafactor fits" in offers
    assert "precision.master" not in offers


def test_auto_streams_where_the_weights_do_not_fit_unless_the_host_is_full_or_it_is_told_not_to(capsys):
    job = *TINY, "roles.denoiser=lora", "data.resolution=16", "train.micro_batch_size=auto", "data.cache=true"
    job = *job, "backend=cuda", "precision=bf16"
    resident = planned(capsys, *job, "fsdp.activation_checkpointing=true")["peak"]
    card = 0.9 * resident / 0.775

    def choose(*settings, host=math.inf):
        with open_planner(config_of(*job, *settings), 1, 1, Workload(offload_room=host)) as planner:
            return planner.choose(card)

    layout, estimate = choose()
    assert layout["models.unet.offload"]
    assert 0 <= room_for_tensors(card) - estimate.peak < min(estimate.streamed["unet"][:1]) + 0.02 * card
    with pytest.raises(DoesNotFit, match="in the host's memory"):
        choose(host=1000)
    with pytest.raises(DoesNotFit, match=r"models\.unet\.offload=true"):
        choose("fsdp.offload=false")
