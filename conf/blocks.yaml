# The defaults of blocks that are off until they are `true`, or one of their keys is set.

# algo.network.memory: an LSTM for the actor and the critic
memory:
  memory_size: 128 # the size of h and c together, so the LSTM has half as many units
  sequence_length: 16 # the steps that gradients flow back through

# algo.reward_signals.NAME. Each has its own value head; null turns one off.
reward_signals:
  extrinsic:
    _target_: extrinsic
    gamma: 0.99 # the discount of this signal's return
    strength: 1.0 # what this signal's rewards are multiplied by
  gail:
    _target_: gail
    gamma: 0.99
    strength: 1.0
    # demo_path is required: a .demo file, or a folder of them
    use_actions: false # the discriminator sees actions, and not only observations
    use_vail: false # use the variational bottleneck (VAIL)
    learning_rate: 3.0e-4 # the learning rate of this signal's networks
    network: &network # as algo.network
      hidden_units: 128
      num_layers: 2
      normalize: true
      vis_encode_type: simple
      goal_conditioning_type: none
      encoders: {}
  curiosity:
    _target_: curiosity
    gamma: 0.99
    strength: 0.02
    learning_rate: 3.0e-4
    network: *network # the same keys and defaults as gail's
  rnd:
    _target_: rnd
    gamma: 0.99
    strength: 0.01
    learning_rate: 1.0e-4
    network: *network # the same keys and defaults as gail's

# algo.behavioral_cloning: cloning beside another learner
behavioral_cloning:
  # demo_path is required: a .demo file, or a folder of them
  strength: 1.0 # multiplies the learning rate
  steps: 0 # that rate falls to zero over this many steps; 0 keeps it
  batch_size: null # the cloning minibatch; by default the learner's
  num_epoch: 3 # passes after each on-policy update; sac takes one minibatch after each of its own
  samples_per_update: 0 # the most rows in one pass; 0 for all

# algo.self_play
self_play:
  save_steps: 20000 # learner steps between two snapshots
  window: 10 # how many snapshots are kept
  swap_steps: 10000 # learner steps between two copies of the latest policy
  play_against_latest_model_ratio: 0.5 # the share of games against the latest copy
  team_change: null # learner steps before the next team learns; by default 5 * save_steps
  sampling: uniform # uniform, or prioritized to favour opponents that still beat the learner
  opponents: [] # more for the pool: runs, checkpoints, ONNX files, module:function or random
  anchors: [random] # fixed players that wins, draws and losses are logged against
  anchor_share: 0.05 # the share of games against the anchors
  initial_elo: 1200.0 # the rating that a policy starts with
  elo_k: 1.0 # the most that one game moves a rating

# A lesson
lesson:
  completion_criteria: null # only the last lesson can do without

# The end of a lesson
completion_criteria:
  # One of progress, reward, group_reward, return, elo, win_rate, or a reported statistic's name
  measure: reward
  behavior: null # whose results count; needed only if there are several
  threshold: 0.0 # the lesson ends when the measure is above this
  min_lesson_length: 100 # episodes needed first, and the window that the mean is taken over
  signal_smoothing: true # keep a quarter of the previous mean
  require_reset: false # drop all running episodes when the lesson ends

# curriculum.auto
auto:
  parameters: {} # NAME: {easy: 1, target: 9}; a target can be a range, [8, 10]
  behavior: null # whose results count; needed only if there are several
  success: 0.0 # an episode succeeds if its reward is above this
  aim: 0.4 # difficulty rises while more than this share succeed, and falls while fewer do
  rate: 0.1 # the rise in one parameter's difficulty, out of 1, for each unit of success above aim
  window: 25 # episodes between two changes

# Samplers, by sampler_type
constant: {sampler_type: constant, value: 0.0, seed: -1}
uniform: {sampler_type: uniform, min_value: 0.0, max_value: 1.0, seed: -1}
gaussian: {sampler_type: gaussian, mean: 1.0, st_dev: 1.0, seed: -1}
multirangeuniform: {sampler_type: multirangeuniform, intervals: [[0.0, 1.0]], seed: -1}

# levels, for stage=bots, unless any are given
levels: {easy: 0.4, normal: 0.7, hard: 1.0}
