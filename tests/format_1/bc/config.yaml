seed: 0
max_steps: 300
summary_freq: 100
checkpoint_interval: 500000
checkpoint_minutes: 10.0
keep_checkpoints: 5
init_from: null
demos: demos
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
  _target_: pipeline.algos.bc.make
  name: bc
  max_steps: null
  summary_freq: null
  init_from: null
  learning_rate: 0.001
  learning_rate_schedule: constant
  max_grad_norm: null
  batch_size: 32
  network:
    hidden_units: 4
    num_layers: 2
    normalize: true
    vis_encode_type: simple
    goal_conditioning_type: hyper
    encoders: {}
    memory: null
    deterministic: false
  held_out: 0.2
  patience: 1000
  teacher: null
  buffer_size: 100000
  steps_per_round: 1024
  batches_per_round: 32
behaviors: {}
env: null
curriculum:
  parameters: {}
  lessons: {}
  auto: null
  revisit: 0.0
