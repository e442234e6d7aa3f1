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

buffer_size: 1000000 # rows in the replay ring
buffer_init_steps: 1000 # steps before the first update
steps_per_update: 1.0
reward_signal_steps_per_update: null # by default the same
tau: 0.01 # how fast the target critics follow
init_entcoef: 0.2 # the temperature at the start; it then tunes itself
n_step: 3 # rewards summed before bootstrapping
burn_in: 8 # with memory, the steps that warm it up before a sequence
save_replay_buffer: true # in checkpoints; without it a resumed run refills the ring
