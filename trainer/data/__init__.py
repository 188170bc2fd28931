"""Sources, decoding, order and loading."""
