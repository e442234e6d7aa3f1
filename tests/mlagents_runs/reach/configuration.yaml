default_settings: null
behaviors:
  Reach:
    trainer_type: ppo
    hyperparameters:
      batch_size: 64
      buffer_size: 256
      learning_rate: 0.003
      beta: 0.005
      epsilon: 0.2
      lambd: 0.95
      num_epoch: 3
      shared_critic: false
      learning_rate_schedule: constant
      beta_schedule: constant
      epsilon_schedule: constant
    checkpoint_interval: 500000
    network_settings:
      normalize: true
      hidden_units: 16
      num_layers: 2
      vis_encode_type: simple
      memory: null
      goal_conditioning_type: hyper
      deterministic: false
    reward_signals:
      extrinsic:
        gamma: 0.99
        strength: 1.0
        network_settings:
          normalize: false
          hidden_units: 128
          num_layers: 2
          vis_encode_type: simple
          memory: null
          goal_conditioning_type: hyper
          deterministic: false
    init_path: null
    keep_checkpoints: 5
    even_checkpoints: false
    max_steps: 24000
    time_horizon: 64
    summary_freq: 6000
    threaded: false
    self_play: null
    behavioral_cloning: null
env_settings:
  env_path: Game
  env_args:
  - --scene
  - reach
  base_port: 5005
  num_envs: 1
  num_areas: 1
  timeout_wait: 60
  seed: 0
  max_lifetime_restarts: 10
  restarts_rate_limit_n: 1
  restarts_rate_limit_period_s: 60
engine_settings:
  width: 84
  height: 84
  quality_level: 5
  time_scale: 20
  target_frame_rate: -1
  capture_frame_rate: 60
  no_graphics: false
  no_graphics_monitor: false
environment_parameters:
  goal_radius:
    curriculum:
    - value:
        sampler_type: constant
        sampler_parameters:
          seed: 0
          value: 0.4
      name: wide
      completion_criteria:
        behavior: Reach
        measure: progress
        min_lesson_length: 0
        signal_smoothing: true
        threshold: 0.1
        require_reset: false
    - value:
        sampler_type: constant
        sampler_parameters:
          seed: 1
          value: 0.3
      name: narrow
      completion_criteria:
        behavior: Reach
        measure: progress
        min_lesson_length: 0
        signal_smoothing: true
        threshold: 1.0
        require_reset: false
    - value:
        sampler_type: constant
        sampler_parameters:
          seed: 2
          value: 0.08
      name: tight
      completion_criteria: null
checkpoint_settings:
  run_id: reach
  initialize_from: null
  load_model: false
  resume: false
  force: false
  train_model: false
  inference: false
  results_dir: results
torch_settings:
  device: null
debug: false
