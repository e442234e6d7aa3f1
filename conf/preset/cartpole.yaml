# @package _global_
# CartPole, in as few seconds as we could make it.
defaults:
  - override /env: gym
  - override /algo: ppo

max_steps: 100000
evaluation: {deterministic: true}
env: {id: CartPole-v1, num_envs: 32}
algo:
  buffer_size: 1024
  batch_size: 256
  num_epoch: 8
  learning_rate: 3.0e-3
  beta: 0.02
