# @package _global_
# MiniGrid's DoorKey. Change env.id for its other tasks. Needs pip install ".[minigrid]".
defaults:
  - override /env: gym
  - override /algo: ppo

max_steps: 200000
env: {id: "minigrid:MiniGrid-DoorKey-5x5-v0"}
algo:
  num_epoch: 4
  learning_rate: 1.0e-3
  buffer_size: 1024
  batch_size: 256
  beta: 0.01
