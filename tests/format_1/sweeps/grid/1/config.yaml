seed: 1
max_steps: 60
summary_freq: 10000
checkpoint_interval: 500000
checkpoint_minutes: 10.0
keep_checkpoints: 5
init_from: null
demos: null
experiment: pipeline
run_name: null
output_dir: /game/outputs
device: cpu
threads: null
evaluation:
  interval: 50000
  episodes: 32
  final_episodes: 2
  deterministic: false
  target: null
  max_ticks: 10000
  gif: false
tracking:
  mode: offline
  patience: 120.0
algo:
  _target_: pipeline.algos.sac.SAC
  name: sac
  max_steps: null
  summary_freq: null
  init_from: null
  learning_rate: 0.001
  learning_rate_schedule: constant
  max_grad_norm: null
  batch_size: 8
  network:
    hidden_units: 4
    num_layers: 2
    normalize: true
    vis_encode_type: simple
    goal_conditioning_type: hyper
    encoders: {}
    memory: null
    deterministic: false
  buffer_size: 256
  reward_signals:
    extrinsic:
      _target_: pipeline.rewards.signal.Extrinsic
      gamma: 0.99
      strength: 1.0
  behavioral_cloning: null
  self_play: null
  buffer_init_steps: 20
  steps_per_update: 8.0
  reward_signal_steps_per_update: null
  tau: 0.01
  init_entcoef: 0.2
  n_step: 3
  burn_in: 8
  save_replay_buffer: true
behaviors: {}
env:
  _target_: pipeline.envs.gym.make
  name: gym
  num_envs: 2
  num_workers: 0
  separate_evaluation: true
  kwargs: {}
  difficulty: {}
  restarts:
    timeout_wait: 60.0
    max_lifetime_restarts: 10
    restarts_rate_limit_n: 3
    restarts_rate_limit_period_s: 60.0
  id: Pendulum-v1
  groups: auto
  shared_reward: none
  entities: []
  goals: []
  statistics: []
curriculum:
  parameters: {}
  lessons: {}
  auto: null
  revisit: 0.0
