# QMIX (Rashid et al. 2018): a team's Q is a monotonic mix of its members'. Actions are discrete.
defaults:
  - shared/learner@_here_
  - shared/rewards@_here_
  - _self_

_target_: qmix
name: qmix
mixer: bounded # bounded, monotonic for the paper's weights with no bound, sum (vdn), or your own class
mixer_kwargs: null # more arguments for your own mixer, as in algo.mixer_kwargs.units=16
learning_rate_schedule: constant
max_grad_norm: 10.0
batch_size: 128 # moments in one gradient step; a moment is one decision of a whole group
reward_signals:
  extrinsic: {gamma: 0.95} # with a longer horizon, the maximum's bias builds up in the values

buffer_size: 250000 # rows in the replay buffer
buffer_init_steps: 1000 # steps before the first update
steps_per_update: 32.0 # steps between two gradient steps
target_update_interval: 25 # gradient steps between two copies to the target networks
n_step: 1 # rewards summed before bootstrapping; with more, exploration lowers the values
exploration_initial: 1.0 # the first epsilon: the chance of a random choice
exploration_final: 0.05 # the last epsilon
exploration_fraction: 0.2 # the share of the budget over which epsilon falls
scale_rewards: true # learn values on a scale that follows the rewards, so that any units will do
