# @package _global_
# Hopper, at RL Zoo's budget. Needs pip install "gymnasium[mujoco]".
defaults:
  - override /env: gym
  - override /algo: ppo

max_steps: 1000000
evaluation: {interval: 200000, episodes: 8, final_episodes: 50, deterministic: true, gif: false}
env: {id: Hopper-v4, num_envs: 16}
algo:
  num_epoch: 8
  beta: 0.0
  reward_signals: {extrinsic: {gamma: 0.995}}
