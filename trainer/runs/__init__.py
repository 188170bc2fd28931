"""What a run of the command line stores beside its tensors, and how it is found and recognised again."""
