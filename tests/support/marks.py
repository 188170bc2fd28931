"""Marks for single cases of a parametrised test."""

import pytest


def wide(*values):
    """A case that only `make test-all` runs. Another case of the same behaviour must stay in `make test`."""
    return pytest.param(*values, marks=pytest.mark.wide)


def wide_but(kept, cases):
    assert set(kept) <= set(cases)
    return [case if case in kept else wide(case) for case in cases]
