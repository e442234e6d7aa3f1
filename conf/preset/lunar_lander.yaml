# @package _global_
# LunarLander, at RL Zoo's budget. Needs pip install "gymnasium[box2d]".
defaults:
  - override /env: gym
  - override /algo: ppo

max_steps: 1000000
evaluation: {interval: 200000, deterministic: true}
env: {id: LunarLander-v3, num_envs: 32}
algo:
  batch_size: 512
  num_epoch: 4
  buffer_size: 8192
  learning_rate: 2.0e-3
  lambd: 0.98
  beta: 0.01
  reward_signals: {extrinsic: {gamma: 0.999}}
