# @package _global_
# A sparse task. Either novelty signal is enough: set the other to null.
defaults:
  - override /env: gym
  - override /algo: ppo

max_steps: 60000
env: {id: MountainCarContinuous-v0}
algo:
  buffer_size: 4096
  batch_size: 512
  num_epoch: 4
  learning_rate: 1.0e-3
  lambd: 0.98
  optimistic_critic: false # That would find the flag too, and hide what the signals do.
  reward_signals:
    curiosity: {strength: 1.0, network: {hidden_units: 32}}
    rnd: {strength: 1.0, network: {hidden_units: 32}}
