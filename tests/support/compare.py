import numpy as np
import pytest
import torch

from tests.support import reference


def assert_metrics(run, rows, tolerance=1e-5):
    assert [row["step"] for row in run.metrics] == list(range(1, len(rows) + 1))
    assert run.losses == pytest.approx([row["loss"] for row in rows], abs=tolerance, rel=0)
    for row, wanted in zip(run.metrics, rows, strict=True):
        assert {key: row[key] for key in wanted} == pytest.approx(wanted, rel=10 * tolerance)


def assert_close(model, wanted, tolerance=2e-5):
    torch.testing.assert_close(model.state_dict(), wanted.state_dict(), atol=tolerance, rtol=0)


def assert_follows(run, expected, *, tolerance=1e-5):
    """The run's metrics, and its export as stock diffusers loads it, against the plain-PyTorch result."""
    assert_metrics(run, expected.rows, tolerance)
    exported = reference.load(run.folder / "export", kind=type(expected.pipe))
    for name, model in reference.modules_of(expected.pipe).items():
        assert_close(getattr(exported, name), model, 2 * tolerance)


def weights_of(models):
    """By the names that `Run.weights` has."""
    return {f"{name}.{key}": value for name, model in models.items() for key, value in model.state_dict().items()}


def assert_same_updates(found, wanted, start, tolerance):
    """For half precision: each model ends within `tolerance` of the distance that training moved it.

    Adam takes a full step whatever the size of a gradient, so rounding can send a single weight the other way.
    A model that did not train at all is off by 1.
    """
    moved = {key.partition(".")[0] for key in wanted if not torch.equal(wanted[key], start[key])}
    assert moved
    for model in moved | {key.partition(".")[0] for key in found}:
        keys = [key for key in found if key.startswith(f"{model}.")]
        assert keys, f"{model} was not exported"
        ours, theirs, before = (torch.cat([each[key].flatten() for key in keys]) for each in (found, wanted, start))
        assert ours.dist(theirs) <= tolerance * theirs.dist(before), model


def difference(first, second):
    """Between two images, in levels."""
    return np.abs(np.asarray(first, dtype=int) - np.asarray(second, dtype=int)).max()


def assert_identical(weights, expected):
    torch.testing.assert_close(weights, expected, atol=0, rtol=0)


def without_timings(rows):
    measured = ("seconds", "per_second", "bytes", "compilations", "utilisation")
    return [{key: value for key, value in row.items() if not key.endswith(measured)} for row in rows]
