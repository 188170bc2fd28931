_target_: trainer.tasks.lcm.Lcm
guidance: ${sample.guidance}
solver_steps: 50
huber_c: 1e-3
