# @package _global_
# The foraging preset's task, for value decomposition. Needs pip install ".[envs]".
defaults:
  - override /env: gym
  - override /algo: qmix

max_ticks: 2000000
summary_freq: 100000
evaluation: {interval: 200000, episodes: 100, target: 0.9, gif: false}
env: {id: "lbforaging:Foraging-8x8-2p-2f-coop-v3", num_envs: 32}
algo:
  learning_rate: 5.0e-4
  steps_per_update: 64
  batch_size: 256
  buffer_size: 500000
  n_step: 3
  target_update_interval: 100
  exploration_fraction: 0.15
  network: {hidden_units: 128}
  reward_signals: {extrinsic: {gamma: 0.95}}
