defaults:
  - autoencoder
  - _self_

_target_: trainer.tasks.vae_gan.VaeGan
adversarial_weight: 0.1
adversarial_from: 1
adaptive_weight: false
perceptual_weight: 1.0
