# @package _global_
# PPO's Atari settings (Schulman et al. 2017), with sticky actions. Change env.id for another game.
# Needs pip install ".[atari]".
defaults:
  - override /env: gym
  - override /algo: ppo

max_steps: 10000000
summary_freq: 20000
evaluation: {interval: 500000, episodes: 8, final_episodes: 30}
env: {id: "ale_py:ALE/SpaceInvaders-v5", num_envs: 8}
algo:
  num_epoch: 4
  buffer_size: 1024
  batch_size: 256
  learning_rate: 2.5e-4
  epsilon: 0.1
  beta: 0.01
  beta_schedule: constant
  max_grad_norm: 0.5
  shared_critic: true
  optimistic_critic: false
  network: {vis_encode_type: nature_cnn, hidden_units: 512, num_layers: 1}
