"""Paths and URLs: atomic writes, ownership, and folders on a disk or in an object store."""
