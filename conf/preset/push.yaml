# @package _global_
# An asymmetric game: one side seeks a landmark, and the other keeps it away. Needs ".[envs]".
defaults:
  - override /env: pettingzoo
  - override /algo: ppo

max_steps: 40000
evaluation: {interval: 10000}
env: {id: mpe2.simple_push_v3, num_envs: 32}
algo:
  batch_size: 512
  num_epoch: 4
  joint_ratio: false
  buffer_size: 2048
  learning_rate: 3.0e-3
  lambd: 0.9
  reward_signals: {extrinsic: {gamma: 0.9}}
  self_play: {team_change: 10000, save_steps: 10000}
