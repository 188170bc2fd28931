# @package _global_
defaults:
  - override /hydra/sweeper: optuna

hydra:
  sweeper:
    direction: minimize
    n_trials: 20
    n_jobs: 1
    # With a seed, the same command proposes the same trials again, and so resumes.
    sampler:
      seed: 0
