# @package _global_
# VMAS's navigation, as BenchMARL sets it up, at 60 copies and 3 epochs.
defaults:
  - override /env: vmas
  - override /algo: mappo

max_steps: 540000 # 180,000 ticks of 3 agents
summary_freq: 18000
evaluation: {interval: 180000, deterministic: true}
env:
  kwargs: {n_agents: 3, shared_rew: false}
algo:
  buffer_size: 18000
  batch_size: 1200
  num_epoch: 3
  learning_rate: 3.0e-4
  learning_rate_schedule: constant
  lambd: 0.9
  beta: 0.0
  max_grad_norm: 5.0
  network: {hidden_units: 256}
