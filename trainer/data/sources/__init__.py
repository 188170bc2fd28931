"""The ways in which data sets are kept. Each module lists one of them as records."""
