# @package _global_
# Hopper, at RL Zoo's budget, with ppo's defaults. Needs pip install "gymnasium[mujoco]".
defaults:
  - override /env: gym
  - override /algo: ppo

max_steps: 1000000
evaluation: {interval: 200000, episodes: 8, final_episodes: 50, deterministic: true, gif: false}
env: {id: Hopper-v4, num_envs: 16}
