# All that `pipeline-learn` knows of the keys of an ML-Agents file.

# Where each is among our settings. The first row that a key begins with applies, and the rest of the
# key stays as it is. A word in capitals stands for any name. null is for what the command itself reads.
keys:
  env_settings.env_path: env.path
  env_settings.env_args: env.args
  env_settings.seed: seed
  env_settings.timeout_wait: env.restarts.timeout_wait
  env_settings.max_lifetime_restarts: env.restarts.max_lifetime_restarts
  env_settings.restarts_rate_limit_n: env.restarts.restarts_rate_limit_n
  env_settings.restarts_rate_limit_period_s: env.restarts.restarts_rate_limit_period_s
  env_settings: env
  engine_settings: env.engine
  torch_settings.device: device
  torch_settings: null
  checkpoint_settings.run_id: run_name
  checkpoint_settings.results_dir: output_dir
  checkpoint_settings: null
  debug: null
  environment_parameters.NAME.curriculum.N.value: curriculum.lessons.NAME.N.parameters.NAME
  environment_parameters.NAME.curriculum: curriculum.lessons.NAME
  environment_parameters: curriculum.parameters

# The same inside `behaviors.NAME`, and inside `default_settings`, which is our `algo`.
trainer_keys:
  hyperparameters: ""
  network_settings: network
  init_path: init_from
  reward_signals.extrinsic.network_settings: null
  reward_signals.NAME.network_settings.memory: null
  reward_signals.NAME.network_settings.deterministic: null
  reward_signals.NAME.network_settings: reward_signals.NAME.network
  trainer_type: null
  checkpoint_interval: null
  keep_checkpoints: null
  even_checkpoints: null
  threaded: null

# Every key, with ML-Agents' default. `ours` marks one that it lacks, and that has our default.
run:
  env_settings:
    env_path: null
    env_args: null
    base_port: null # free ports, where ML-Agents takes 5005
    num_envs: 1
    num_areas: 1
    timeout_wait: 60
    seed: -1
    max_lifetime_restarts: 10
    restarts_rate_limit_n: 1
    restarts_rate_limit_period_s: 60
    host: ours
    float_image_order: ours
    max_message_mb: ours
    side_channels: ours
    endless_groups: ours
  engine_settings:
    width: 84
    height: 84
    quality_level: 5
    time_scale: 20.0
    target_frame_rate: -1
    capture_frame_rate: 60
    no_graphics: false
    no_graphics_monitor: false
  checkpoint_settings:
    run_id: ppo
    results_dir: results
    resume: false
    force: false
    inference: false
    initialize_from: null
    load_model: false
    train_model: false
  torch_settings:
    device: null

trainer:
  trainer_type: ppo
  max_steps: 500000
  time_horizon: 64
  summary_freq: 50000
  checkpoint_interval: 500000
  keep_checkpoints: 5
  even_checkpoints: false
  init_path: null
  demo_path: ours
  threaded: false
  hyperparameters: {}
  network_settings: {}
  reward_signals: {extrinsic: {}}
  behavioral_cloning: null
  self_play: null

hyperparameters:
  ppo: &on_policy
    batch_size: 1024
    buffer_size: 10240
    learning_rate: 3.0e-4
    learning_rate_schedule: linear
    beta: 0.005
    beta_schedule: null # as learning_rate_schedule
    epsilon: 0.2
    epsilon_schedule: null # as learning_rate_schedule
    lambd: 0.95
    num_epoch: 3
    shared_critic: false
    max_action_change: ours
  poca: *on_policy
  sac:
    batch_size: 128
    buffer_size: 50000
    learning_rate: 3.0e-4
    learning_rate_schedule: constant
    buffer_init_steps: 0
    tau: 0.005
    steps_per_update: 1.0
    reward_signal_steps_per_update: null
    init_entcoef: 1.0
    save_replay_buffer: true # false in ML-Agents
    max_action_change: ours

# Our own settings that ML-Agents lacks, at the values that match it.
matching:
  ppo: &plain
    {max_grad_norm: null, normalize_values: false, optimistic_critic: false, joint_ratio: false}
  poca: *plain
  sac:
    max_grad_norm: null
    n_step: 1
    policy_delay: 1
    policy_q: first
    target_entropy: -1.0
    scale_rewards: false
    noise_hold: 1
    critic_batch_norm: false
    critic_layers: null

network_settings:
  hidden_units: 128
  num_layers: 2
  normalize: false
  vis_encode_type: simple
  goal_conditioning_type: hyper
  deterministic: false
  memory: null

memory: {sequence_length: 64, memory_size: 128}

reward_signals:
  extrinsic: &signal {gamma: 0.99, strength: 1.0, network_settings: null}
  gail: {<<: *signal, encoding_size: null, learning_rate: 3.0e-4, demo_path: null, use_actions: false, use_vail: false}
  curiosity: {<<: *signal, encoding_size: null, learning_rate: 3.0e-4}
  rnd: {<<: *signal, encoding_size: null, learning_rate: 1.0e-4}

behavioral_cloning:
  {demo_path: null, strength: 1.0, steps: 0, batch_size: null, num_epoch: null, samples_per_update: 0}

self_play:
  save_steps: 20000
  team_change: null
  swap_steps: 2000
  window: 10
  play_against_latest_model_ratio: 0.5
  initial_elo: 1200.0
  elo_k: ours
  sampling: prioritized # ML-Agents draws uniformly
  opponents: ours
  anchors: ours
  anchor_share: 0.02 # ML-Agents has no anchors

completion_criteria:
  behavior: null
  measure: reward
  threshold: 0.0
  min_lesson_length: 0
  signal_smoothing: true
  require_reset: false
