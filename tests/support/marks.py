"""Marks for single cases of a parametrised test."""

import pytest


def wide(*values):
    """A case that only `make test-all` runs. Another case of the same behaviour must stay in `make test`."""
    return pytest.param(*values, marks=pytest.mark.wide)
