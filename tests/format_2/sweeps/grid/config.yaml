sweep:
  overrides:
  - ++tracking.mode=offline
  - ++evaluation.gif=false
  - ++evaluation.final_episodes=2
  - ++device=cpu
  - ++algo.network.hidden_units=4
  - ++env.num_envs=2
  - algo=ppo
  - env=gym
  - ++env.id=CartPole-v1
  - ++max_steps=64
  - ++algo.buffer_size=32
  - ++algo.batch_size=16
  - ++seed=0,1
  - hydra.sweep.dir='/game/outputs/second'
  config_dir: null
  varied:
  - seed
  uid: a7c766646e6648b48326d8e077dc4686
  jobs:
  - seed=0
  - seed=1
  search: false
  format: 2
output_dir: /game/outputs
