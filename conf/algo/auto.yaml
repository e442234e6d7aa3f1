# Measures the game, and becomes ppo, coma, sac or masac. It takes any key of those, and keeps it.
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

optimize: time # time reaches a good policy soonest, and steps does so in the fewest of the game's
detect_memory: true # add an LSTM if random play shows that the reward depends on the past
choose_copies: true # lower env.num_envs from its default, where that suits the learner
overlap: true # set rollout=overlap if the game is slow and runs in another process
