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
  - hydra/sweeper=optuna
  - hydra.sweeper.direction=maximize
  - hydra.sweeper.n_trials=2
  - ++confirmations=1
  - ++algo.learning_rate=tag(log,interval(1e-4,1e-2))
  - ++algo.num_epoch=range(2,8,2)
  - ++evaluation.episodes=1
  - hydra.sweep.dir='/game/outputs/search'
  - ++evaluation.interval=12
  config_dir: null
  varied:
  - algo.learning_rate
  - algo.num_epoch
  uid: f5188975ff6a4341a3e80a89bd1078d9
  jobs: []
  search: true
  format: 2
output_dir: /game/outputs
