"""Train several models at once under FSDP."""

__version__ = "0.1.0"
