# @package _global_
# One node a job. Its one task starts a rank for each GPU.
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  launcher:
    nodes: 1
    tasks_per_node: 1
    gpus_per_node: 1
    cpus_per_task: 8
    timeout_min: 240
    max_num_timeout: 20

# submitit requeues a job at its time limit without waiting for a checkpoint.
checkpoint:
  every_minutes: 15
