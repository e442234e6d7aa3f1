# What every environment has.
num_envs: 16 # copies of the game
num_workers: 0 # processes to share them among; 0 keeps them in the trainer's
separate_evaluation: true # evaluate on copies of its own; otherwise score the training episodes
endless_groups: null # true: members end one at a time, and the group never does; null: detect it
kwargs: {} # for the environment's constructor
difficulty: {} # what curriculum=auto may vary, as NAME: {easy: 1, target: 9}

# For a worker or a Unity build that crashes or hangs. -1 lifts a limit.
restarts:
  timeout_wait: 60 # seconds with no answer that count as a hang
  max_lifetime_restarts: 10 # for each worker
  restarts_rate_limit_n: 3 # and at most this many
  restarts_rate_limit_period_s: 60 # in this many seconds
