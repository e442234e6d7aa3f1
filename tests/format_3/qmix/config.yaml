seed: 0
max_steps: 300
max_ticks: null
summary_freq: 100
checkpoint_interval: 500000
checkpoint_minutes: 10.0
keep_checkpoints: 5
fork: null
init_from: null
init_changes: {}
continue_from: null
demos: null
steady_steering: false
experiment: pipeline
run_name: null
output_dir: /game/outputs
device: cpu
threads: null
fast_paths: true
rollout: lockstep
max_lag: 0.5
ray:
  address: null
  collectors: null
  cpus: 1.0
callbacks: null
schedules: {}
evaluation:
  interval: 50000
  episodes: 32
  final_episodes: 2
  deterministic: false
  metric: null
  kwargs: {}
  target: null
  pass_mark: null
  stop_seconds: 10.0
  max_ticks: 100000
  gif: false
tracking:
  mode: offline
  patience: 120.0
algo:
  _target_: qmix
  name: qmix
  max_steps: null
  summary_freq: null
  init_from: null
  learning_rate: 0.001
  learning_rate_schedule: constant
  max_grad_norm: 10.0
  batch_size: 16
  network:
    hidden_units: 4
    num_layers: 2
    normalize: true
    vis_encode_type: simple
    goal_conditioning_type: hyper
    encoders: {}
    memory: null
    deterministic: false
  buffer_size: 400
  reward_signals:
    extrinsic:
      _target_: extrinsic
      gamma: 0.95
      strength: 1.0
  behavioral_cloning: null
  self_play: null
  buffer_init_steps: 100
  steps_per_update: 8.0
  n_step: 1
  scale_rewards: true
  mixer: bounded
  mixer_kwargs: null
  target_update_interval: 25
  exploration_initial: 1.0
  exploration_final: 0.05
  exploration_fraction: 0.2
behaviors: {}
env:
  _target_: dungeon
  name: dungeon
  num_envs: 2
  num_workers: 0
  separate_evaluation: true
  extra_copies: true
  kwargs:
    size: 9
    dragon_speed: 0.6
    dragon_cunning: 0.5
    ticks_per_cell: 4
  difficulty:
    size:
      easy: 4.0
      target: 9.0
    dragon_speed:
      easy: 0.0
      target: 0.6
    dragon_cunning:
      easy: 0.0
      target: 0.5
  restarts:
    timeout_wait: 60.0
    max_lifetime_restarts: 10
    restarts_rate_limit_n: 3
    restarts_rate_limit_period_s: 60.0
  endless_groups: null
  global_state: false
  agent_id: false
  share_policy: true
curriculum:
  parameters: {}
  lessons: {}
  auto:
    parameters:
      size:
        easy: 4.0
        target: 9.0
      dragon_speed:
        easy: 0.0
        target: 0.6
      dragon_cunning:
        easy: 0.0
        target: 0.5
    behavior: null
    success: 0.0
    aim: 0.4
    rate: 0.1
    window: 25
  revisit: 0.0
