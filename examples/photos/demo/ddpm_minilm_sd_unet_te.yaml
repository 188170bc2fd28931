# @package _global_
# Settings under which the UNet learns to read a prompt within a few hundred images.
task:
  # With an offset, a noisy image does not give its colour away, so the UNet has to take that from the prompt.
  noise_offset: 0.2
  min_timestep: 80
  max_timestep: 750
models:
  unet:
    lr: 2e-4
    parts:
      conditioning: {match: ["*.time_emb_proj"], lr: 2e-3}  # the layers that read the timestep embedding
  projection:
    lr: 2e-2
train:
  steps: 140
  batch_size: 4
schedule:
  name: cosine
  warmup_steps: 5
sample:
  every: 140
  per_prompt: 1
checkpoint:
  every: 70
