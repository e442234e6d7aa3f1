# @package _global_
# As a Slurm job array. Needs pip install ".[slurm]", and an output_dir that all nodes see.
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  launcher:
    partition: null
    cpus_per_task: 2
    gpus_per_node: null
    mem_gb: 8
    timeout_min: 240
    max_num_timeout: 20 # a job that runs out of time is queued again, and resumes
    setup: ["export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK"]
