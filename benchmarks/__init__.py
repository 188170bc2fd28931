"""Measurements of speed, memory and fault tolerance. Run each from the checkout, as `python -m benchmarks.NAME`."""
