defaults:
  - shared/learner@_here_
  - shared/rewards@_here_
  - _self_

_target_: sac
name: sac
learning_rate_schedule: constant
batch_size: 256
network:
  hidden_units: 128

buffer_size: 1000000 # rows in the replay buffer
buffer_init_steps: 1000 # steps before the first update
steps_per_update: 1.0 # steps between two gradient steps; 0.5 takes two for each step
reward_signal_steps_per_update: null # the same for reward signals; by default steps_per_update
tau: 0.01 # the Polyak rate at which the target critics follow
policy_delay: 2 # gradient steps of the critics for each one of the policy
init_entcoef: 0.01 # the first temperature, which then tunes itself
target_entropy: -0.5 # what it aims at, for each continuous action
scale_rewards: true # divide them by the standard deviation of the return, where that is above 1
n_step: 3 # rewards summed before bootstrapping
burn_in: 8 # with an LSTM, the steps that warm it up before a sequence
save_replay_buffer: true # keep it in checkpoints; otherwise a resumed run refills it
