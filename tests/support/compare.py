import pytest
import torch
from diffusers import StableDiffusionPipeline


def assert_follows(run, expected, *, tolerance=1e-5, weight_tolerance=2e-5):
    """The run's metrics, and its export as stock diffusers loads it, against the plain-PyTorch result."""
    assert [row["step"] for row in run.metrics] == list(range(1, len(expected.rows) + 1))
    assert run.losses == pytest.approx(expected.losses, abs=tolerance, rel=0)
    for row, wanted in zip(run.metrics, expected.rows, strict=True):
        assert {key: row[key] for key in wanted} == pytest.approx(wanted, rel=10 * tolerance)
    exported = StableDiffusionPipeline.from_pretrained(run.folder / "export", dtype=torch.float32)
    for name in ("unet", "text_encoder", "vae"):
        found, wanted = getattr(exported, name).state_dict(), getattr(expected.pipe, name).state_dict()
        torch.testing.assert_close(found, wanted, atol=weight_tolerance, rtol=0)


def assert_identical(weights, expected):
    torch.testing.assert_close(weights, expected, atol=0, rtol=0)


def without_timings(rows):
    measured = ("seconds", "per_second", "bytes", "compilations")
    return [{key: value for key, value in row.items() if not key.endswith(measured)} for row in rows]
