# @package _global_
# Search for the settings with the best score. Needs pip install ".[optuna]".
# The search's own settings are in hydra/sweeper/optuna.yaml, and the ready spaces in spaces.yaml.
defaults:
  - override /hydra/sweeper: optuna

hydra:
  mode: MULTIRUN
