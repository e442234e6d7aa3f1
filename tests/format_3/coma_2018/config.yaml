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
  _target_: coma_2018
  name: coma_2018
  max_steps: null
  summary_freq: null
  init_from: null
  learning_rate: 0.003
  learning_rate_schedule: linear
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
  buffer_size: 64
  reward_signals:
    extrinsic:
      _target_: extrinsic
      gamma: 0.99
      strength: 1.0
  behavioral_cloning: null
  self_play: null
  scale_rewards: true
  num_epoch: 2
  lambd: 0.8
  target_update_interval: 20
  beta: 0.005
  beta_schedule: linear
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
  lessons:
    dungeon:
    - name: a sleeping dragon
      parameters:
        size:
          seed: -1
          sampler_type: constant
          value: 4.0
        dragon_speed:
          seed: -1
          sampler_type: constant
          value: 0.0
        dragon_cunning:
          seed: -1
          sampler_type: constant
          value: 0.0
      completion_criteria:
        measure: group_reward
        behavior: null
        threshold: 0.8
        min_lesson_length: 200
        signal_smoothing: true
        require_reset: false
    - name: a roaming dragon
      parameters:
        size:
          seed: -1
          sampler_type: constant
          value: 6.0
        dragon_speed:
          seed: -1
          sampler_type: uniform
          min_value: 0.1
          max_value: 0.5
      completion_criteria:
        measure: group_reward
        behavior: null
        threshold: 0.8
        min_lesson_length: 200
        signal_smoothing: true
        require_reset: false
    - name: a wary dragon
      parameters:
        size:
          seed: -1
          sampler_type: constant
          value: 8.0
        dragon_speed:
          seed: -1
          sampler_type: constant
          value: 0.5
        dragon_cunning:
          seed: -1
          sampler_type: constant
          value: 0.25
      completion_criteria:
        measure: group_reward
        behavior: null
        threshold: 0.8
        min_lesson_length: 200
        signal_smoothing: true
        require_reset: false
    - name: the full dungeon
      parameters:
        size:
          seed: -1
          sampler_type: constant
          value: 9.0
        dragon_speed:
          seed: -1
          sampler_type: constant
          value: 0.6
        dragon_cunning:
          seed: -1
          sampler_type: constant
          value: 0.5
      completion_criteria: null
  auto: null
  revisit: 0.0
