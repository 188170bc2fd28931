"""The bundled miniature: its weights, the recipe that made them, and the rule that scores it."""
