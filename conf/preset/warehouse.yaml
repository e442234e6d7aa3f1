# @package _global_
# RWARE: robots fetch shelves. Needs pip install ".[envs]". env.id=rware:rware-small-4ag-v2 is harder.
defaults:
  - override /env: gym
  - override /algo: mappo

max_ticks: 2000000
summary_freq: 200000
evaluation: {interval: 2000000, final_episodes: 100, gif: false}
env: {id: "rware:rware-tiny-4ag-v2", num_envs: 16}
algo:
  learning_rate: 1.0e-3
  network: {hidden_units: 128}
