sweep:
  overrides:
  - tracking.mode=offline
  - evaluation.gif=false
  - evaluation.final_episodes=2
  - device=cpu
  - algo.network.hidden_units=4
  - algo.batch_size=16
  - summary_freq=100
  - env.num_envs=2
  - max_steps=64
  - env=gym
  - env.id=CartPole-v1
  - algo=ppo
  - algo.buffer_size=32
  - seed=0,1
  config_dir: null
  varied:
  - seed
  uid: ca6f0123d1644a958fe6aa2a52661d2c
  jobs:
  - seed=0
  - seed=1
  tasks:
  - CartPole-v1
  search: false
  format: 3
output_dir: /game/outputs
