"""The recipe that made the bundled miniatures, and the rule that scores their samples."""
