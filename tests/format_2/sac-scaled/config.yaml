seed: 0
max_steps: 300
max_ticks: null
summary_freq: 100
checkpoint_interval: 500000
checkpoint_minutes: 10.0
keep_checkpoints: 5
init_from: null
continue_from: null
demos: null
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
      _target_: pipeline.rewards.signal.Extrinsic
      gamma: 0.99
      strength: 1.0
  behavioral_cloning: null
  self_play: null
  buffer_init_steps: 100
  steps_per_update: 8.0
  reward_signal_steps_per_update: null
  tau: 0.01
  init_entcoef: 0.01
  n_step: 3
  burn_in: 8
  save_replay_buffer: true
  policy_delay: 2
  target_entropy: -0.5
  scale_rewards: true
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
  endless_groups: null
  global_state: false
  agent_id: false
  share_policy: true
  entities: []
  goals: []
  images: []
  vectors: []
  ignore: []
  most_entities: 20
  action_limit: 5.0
  detect: true
  id: Pendulum-v1
  groups: auto
  shared_reward: none
  statistics: []
  wrappers: null
curriculum:
  parameters: {}
  lessons: {}
  auto: null
  revisit: 0.0
