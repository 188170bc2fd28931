"""State that a forward pass changes: buffers, parameters, attributes, extra state and the task's own."""
