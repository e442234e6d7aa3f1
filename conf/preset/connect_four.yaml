# @package _global_
defaults:
  - override /env: pettingzoo
  - override /algo: ppo

max_steps: 600000
evaluation: {interval: 100000, episodes: 100, final_episodes: 1000}
env: {id: classic/connect_four-v3, num_envs: 128}
algo:
  beta: 0.02
  network: {hidden_units: 128, normalize: false}
  self_play: {save_steps: 20000, team_change: 20000, sampling: prioritized, opponents: [random]}
