_target_: trainer.tasks.diffusion.Diffusion
min_snr_gamma: null
noise_offset: 0.0
caption_dropout: 0.0
reconstruction_weight: 1.0
min_timestep: 0
max_timestep: null
