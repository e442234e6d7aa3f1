# @package _global_
defaults:
  - override /env: soccer
  - override /algo: coma

max_steps: 3000000
summary_freq: 100000
keep_checkpoints: 0 # for stage=tournament
evaluation: {interval: 500000, episodes: 64}
algo:
  buffer_size: 16384
  batch_size: 2048
  num_epoch: 2
  learning_rate: 3.0e-3
  beta: 0.01
  reward_signals: {extrinsic: {gamma: 0.98}}
  self_play: {save_steps: 300000, swap_steps: 100000, team_change: 500000}
