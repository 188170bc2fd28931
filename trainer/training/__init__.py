"""Setting a run up, the loop, the step, evaluation, and filling caches."""
