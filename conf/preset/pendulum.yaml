# @package _global_
# Pendulum, in as few seconds as we could make it.
defaults:
  - override /env: gym
  - override /algo: ppo

max_steps: 100000
evaluation: {deterministic: true}
env: {id: Pendulum-v1, num_envs: 16}
algo:
  buffer_size: 1024
  batch_size: 256
  num_epoch: 8
  learning_rate: 3.0e-3
  epsilon: 0.3
  max_grad_norm: 0.5
  beta: 0.02
  lambd: 0.8
  reward_signals: {extrinsic: {gamma: 0.95}}
