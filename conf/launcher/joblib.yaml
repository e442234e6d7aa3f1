# @package _global_
# One job on each local core. Needs pip install ".[joblib]".
defaults:
  - override /hydra/launcher: joblib

hydra:
  launcher:
    n_jobs: -1 # all cores; with fewer, each job gets an equal share of them
    batch_size: 1
