# @package _global_
# Play stays very random, so that many positions are seen. Deploy the likeliest move.
defaults:
  - override /env: pettingzoo
  - override /algo: ppo

max_steps: 400000
evaluation: {interval: 100000, episodes: 100, final_episodes: 1000, deterministic: true}
env: {id: classic/connect_four-v3, num_envs: 256}
algo:
  buffer_size: 4096
  batch_size: 512
  num_epoch: 4
  learning_rate: 3.0e-3
  beta: 0.2
  beta_schedule: constant
  reward_signals: {extrinsic: {gamma: 0.85}}
  network: {hidden_units: 128, normalize: false}
  self_play: {save_steps: 20000, team_change: 20000, sampling: prioritized, opponents: [random]}
