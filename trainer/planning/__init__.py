"""Memory and communication of a run on any number of devices, found without devices or weights."""
