"""Building models without their weights, and reading weights a slice at a time."""
