"""This trainer beside a plain diffusers loop on one GPU, at full size, in minutes and with no download."""
