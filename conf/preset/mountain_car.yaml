# @package _global_
# A sparse task. Either novelty signal is enough: set the other to null.
defaults:
  - override /env: gym
  - override /algo: ppo

max_steps: 200000
env: {id: MountainCar-v0, num_envs: 16}
algo:
  lambd: 0.98
  buffer_size: 2048
  batch_size: 256
  reward_signals:
    curiosity: {strength: 1.0, network: {hidden_units: 32}}
    rnd: {strength: 1.0, network: {hidden_units: 32}}
