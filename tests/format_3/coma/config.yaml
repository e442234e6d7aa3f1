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
  _target_: ppo
  name: coma
  max_steps: null
  summary_freq: null
  init_from: null
  learning_rate: 0.002
  learning_rate_schedule: linear
  max_grad_norm: 1.0
  batch_size: 16
  network:
    hidden_units: 4
    num_layers: 2
    normalize: true
    vis_encode_type: simple
    goal_conditioning_type: hyper
    encoders: {}
    memory:
      sequence_length: 4
      memory_size: 4
    deterministic: false
  buffer_size: 64
  reward_signals:
    extrinsic:
      _target_: extrinsic
      gamma: 0.99
      strength: 1.0
    rnd:
      _target_: rnd
      gamma: 0.99
      strength: 0.01
      learning_rate: 0.0001
      network:
        hidden_units: 4
        num_layers: 2
        normalize: true
        vis_encode_type: simple
        goal_conditioning_type: none
        encoders: {}
  behavioral_cloning: null
  self_play:
    save_steps: 100
    team_change: null
    swap_steps: 100
    window: 2
    play_against_latest_model_ratio: 0.5
    initial_elo: 1200.0
    elo_k: 1.0
    sampling: uniform
    opponents: []
    anchors:
    - random
    anchor_share: 0.05
  max_action_change: null
  critic: counterfactual
  shared_critic: false
  critic_kwargs: null
  loss: null
  loss_kwargs: null
  advantage: null
  advantage_kwargs: null
  joint_ratio: false
  num_epoch: 4
  lambd: 0.95
  time_horizon: null
  epsilon: 0.2
  epsilon_schedule: constant
  beta: 0.005
  beta_schedule: linear
  normalize_values: true
  optimistic_critic: true
  initial_std: null
behaviors: {}
env:
  _target_: soccer
  name: soccer
  num_envs: 2
  num_workers: 0
  separate_evaluation: true
  extra_copies: true
  kwargs:
    goal_width: 0.56
    ticks: 20
  difficulty: {}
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
  auto: null
  revisit: 0.0
