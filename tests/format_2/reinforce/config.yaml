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
run_name: reinforce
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
  _target_: my_project.reinforce.Reinforce
  name: reinforce
  max_steps: null
  summary_freq: null
  init_from: null
  learning_rate: 0.01
  learning_rate_schedule: linear
  max_grad_norm: null
  batch_size: 32
  network:
    hidden_units: 4
    num_layers: 2
    normalize: true
    vis_encode_type: simple
    goal_conditioning_type: hyper
    encoders:
      distance: my_project.encoder.Gated
    memory: null
    deterministic: false
  gamma: 0.95
behaviors: {}
env:
  _target_: my_project.environment.Line
  name: line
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
  length: 6
curriculum:
  parameters: {}
  lessons: {}
  auto: null
  revisit: 0.0
