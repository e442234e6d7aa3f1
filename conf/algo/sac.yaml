defaults:
  - shared/learner@_here_
  - shared/rewards@_here_
  - _self_

_target_: pipeline.algos.sac.SAC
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
init_entcoef: 0.2 # the first temperature, which then tunes itself
n_step: 3 # rewards summed before bootstrapping
burn_in: 8 # with an LSTM, the steps that warm it up before a sequence
save_replay_buffer: true # keep it in checkpoints; otherwise a resumed run refills it
