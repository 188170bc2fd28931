"""The root module, model specs, weight files, the hub and LoRA."""
