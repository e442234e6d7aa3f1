# @package _global_
# CartPole, in as few seconds as we could make it.
defaults:
  - override /env: gym
  - override /algo: ppo

max_steps: 100000
evaluation: {deterministic: true}
env: {id: CartPole-v1, num_envs: 64}
algo:
  buffer_size: 1024
  batch_size: 512
  num_epoch: 4
  learning_rate: 5.0e-3
  beta: 0.02
