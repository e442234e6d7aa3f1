# @package _global_
# Acrobot, at RL Zoo's budget.
defaults:
  - override /env: gym
  - override /algo: ppo

max_steps: 1000000
evaluation: {interval: 200000, deterministic: true}
env: {id: Acrobot-v1, num_envs: 32}
algo:
  buffer_size: 4096
  batch_size: 512
  num_epoch: 4
  learning_rate: 3.0e-3
  lambd: 0.94
  beta: 0.001
