# Looks at the game and the budget, and becomes ppo, coma, sac or masac. A value that you give is kept.
defaults:
  - shared/learner@_here_
  - shared/rewards@_here_
  - _self_

_target_: auto
name: auto
learning_rate: null # null chooses it
learning_rate_schedule: null # null chooses it
batch_size: null # null chooses it
network:
  hidden_units: null # null chooses it
reward_signals:
  extrinsic: {gamma: null} # null chooses the discount

overlap: true # set rollout=overlap if the game is slow and runs in another process
