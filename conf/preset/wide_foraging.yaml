# @package _global_
# Four foragers on a 15 by 15 field. Needs pip install ".[envs]".
defaults:
  - override /env: gym
  - override /algo: mappo

max_ticks: 4000000
summary_freq: 200000
evaluation: {interval: 1000000, episodes: 100, gif: false}
env: {id: "lbforaging:Foraging-15x15-4p-3f-v3", num_envs: 32}
algo:
  learning_rate: 1.0e-3
  buffer_size: 8192
  batch_size: 1024
  lambd: 0.9
  beta: 0.03
  network: {hidden_units: 128, num_layers: 3}
  reward_signals: {extrinsic: {gamma: 0.98}}
