# @package _global_
# Two agents that can lift food only together. Needs pip install ".[envs]".
defaults:
  - override /env: gym
  - override /algo: coma

max_steps: 10000000 # 5M ticks of 2 agents
summary_freq: 50000
evaluation: {interval: 200000, episodes: 100, target: 0.95}
env: {id: "lbforaging:Foraging-8x8-2p-2f-coop-v3", num_envs: 32}
algo:
  learning_rate: 1.0e-3
  learning_rate_schedule: constant
  lambd: 0.9
  beta: 0.04 # With less, play can settle before it has found the reward.
