# @package _global_
# With a small entropy bonus, play narrows to a few openings and never learns to answer the others.
defaults:
  - override /env: pettingzoo
  - override /algo: ppo

max_steps: 200000
evaluation: {interval: 100000, episodes: 100, final_episodes: 1000, deterministic: true}
env: {id: classic/tictactoe-v3, num_envs: 256}
algo:
  buffer_size: 4096
  batch_size: 512
  num_epoch: 4
  learning_rate: 1.0e-3
  beta: 0.2
  beta_schedule: constant
  self_play: true
