defaults:
  - shared/learner@_here_
  - _self_

_target_: my_project.reinforce.Reinforce
name: reinforce
gamma: 0.95
learning_rate: 0.01
network:
  encoders: {distance: my_project.encoder.Gated}
