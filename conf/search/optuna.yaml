# @package _global_
# Search the algorithm's space (in spaces.yaml) for the best score. Needs pip install ".[optuna]".
defaults:
  - override /hydra/sweeper: optuna

hydra:
  mode: MULTIRUN
  sweeper:
    direction: maximize
    n_trials: 20
    n_jobs: 1 # trials at once; raise it together with a launcher
    sampler:
      seed: 0
      n_startup_trials: 6 # random trials before the search begins to aim
