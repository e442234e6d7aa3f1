# @package _global_
defaults:
  - override /env: pettingzoo
  - override /algo: ppo

max_steps: 600000
evaluation: {interval: 100000, episodes: 100, final_episodes: 1000, deterministic: true}
env: {id: classic/connect_four-v3, num_envs: 128}
algo:
  beta: 0.03
  learning_rate: 2.0e-3
  lambd: 0.8
  network: {hidden_units: 128, normalize: false}
  self_play: {save_steps: 20000, team_change: 20000, sampling: prioritized, opponents: [random]}
