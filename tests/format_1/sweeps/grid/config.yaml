sweep:
  overrides:
  - ++tracking.mode=offline
  - ++evaluation.gif=false
  - ++evaluation.final_episodes=2
  - ++device=cpu
  - ++algo.network.hidden_units=4
  - ++env.num_envs=2
  - algo=sac
  - env=gym
  - ++env.id=Pendulum-v1
  - ++max_steps=60
  - ++algo.buffer_size=256
  - ++algo.batch_size=8
  - ++algo.buffer_init_steps=20
  - ++algo.steps_per_update=8
  - ++seed=0,1
  - hydra.sweep.dir=/game/outputs/first
  config_dir: null
  varied:
  - seed
  uid: aa519f27ec334d32aa65eb270e5c2e0b
  jobs:
  - seed=0
  - seed=1
output_dir: /game/outputs
