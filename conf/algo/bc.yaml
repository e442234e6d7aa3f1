# Cloning. Offline it learns from `demos`; online, from `teacher`.
defaults:
  - shared/learner@_here_
  - _self_
  - override /env@_global_.env: none

_target_: bc
name: bc
learning_rate_schedule: constant
batch_size: 128

# Offline
held_out: 0.2 # offline, the share of episodes kept for validation
patience: 20 # offline, stop after this many epochs with no better held-out loss

# Online
teacher: null # for DAgger: a run, a checkpoint, an ONNX file, or a function as module:name
buffer_size: 100000 # for DAgger, the labelled rows kept
steps_per_round: 1024 # for DAgger, the steps between two rounds of learning
batches_per_round: 32 # for DAgger, the gradient steps in each round
