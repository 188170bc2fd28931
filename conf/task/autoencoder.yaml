_target_: trainer.tasks.autoencoder.Autoencoder
kl_weight: 1e-6
