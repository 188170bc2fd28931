"""What to compute: losses, update phases and samples."""
