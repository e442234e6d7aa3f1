defaults:
  - shared/learner@_here_
  - shared/rewards@_here_
  - _self_

_target_: sac
name: sac
learning_rate_schedule: constant
batch_size: 128
network:
  hidden_units: 128

buffer_size: 1000000 # rows in the replay buffer
buffer_init_steps: 1000 # steps before the first update
steps_per_update: 1.0 # steps between two gradient steps; 0.5 takes two for each step
reward_signal_steps_per_update: null # the same for reward signals; by default steps_per_update
tau: 0.03 # the Polyak rate at which the target critics follow
policy_delay: 3 # gradient steps of the critics for each one of the policy
init_entcoef: 0.05 # the first temperature, which then tunes itself
target_entropy: -0.5 # what it aims at, for each continuous action
entropy_share: 0.2 # a branch aims at this share of the most entropy that its legal choices allow
scale_rewards: true # learn values on a scale that follows the rewards, so that any units will do
policy_q: smaller # the twin whose Q the policy climbs: first, mean or smaller
noise_hold: 1 # the most decisions that exploration noise is kept for; 1 draws it afresh
critic_batch_norm: true # the twins have batch norm and ReLU; false gives them plain Swish layers
critic_units: null # the width of the twins; by default network.hidden_units
critic_layers: 3 # their hidden layers; null takes network.num_layers
n_step: 1 # rewards summed before bootstrapping
burn_in: 8 # with an LSTM, the steps that warm it up before a sequence
save_replay_buffer: true # keep it in checkpoints; otherwise a resumed run refills it
max_action_change: null # the most that a continuous action on -1..1 may move in a decision, on average
demo_path: null # recordings to start from and to replay; by default the run's demos
recorded_share: 0.25 # the share of each batch that is drawn from those
