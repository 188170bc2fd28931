"""Model families: their components, prompt encoding and noise schedule."""
