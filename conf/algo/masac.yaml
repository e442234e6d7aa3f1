# SAC for a team, with an attention critic over its living members. It takes any actions.
defaults:
  - shared/learner@_here_
  - shared/rewards@_here_
  - _self_

_target_: masac
name: masac
learning_rate_schedule: constant
max_grad_norm: 10.0
batch_size: 128 # moments in one gradient step; a moment is one decision of a whole group
reward_signals:
  extrinsic: {gamma: 0.95} # a shorter horizon than usual, which Q-learning fits sooner

buffer_size: 250000 # rows in the replay buffer
buffer_init_steps: 2000 # steps before the first update
steps_per_update: 12.0 # steps between two gradient steps
tau: 0.02 # the Polyak rate at which the target critics follow
init_entcoef: 0.01 # the first temperature, which then tunes itself
entropy_share: 0.4 # a branch aims at this share of the most entropy that its legal choices allow
n_step: 3 # rewards summed before bootstrapping
target_entropy: -0.5 # what the temperature aims at, for each continuous action
policy_delay: 2 # gradient steps of the critics for each one of the policy
scale_rewards: true # learn values on a scale that follows the rewards, so that any units will do
policy_q: smaller # the twin whose Q the policy climbs: first, mean or smaller
noise_hold: 1 # the most decisions that exploration noise is kept for; 1 draws it afresh
critic_batch_norm: true # the twins have batch norm and ReLU; false gives them plain Swish layers
critic_units: null # the width of the twins; by default network.hidden_units
critic_layers: null # their hidden layers; null takes network.num_layers
max_action_change: null # the most that a continuous action on -1..1 may move in a decision, on average
demo_path: null # recordings to start from and to replay; by default the run's demos
recorded_share: 0.25 # the share of each batch that is drawn from those
