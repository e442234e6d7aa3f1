# What every environment has.
num_envs: 16 # copies of the game
num_workers: 0 # processes to share the copies among; 0 keeps them in the trainer's
separate_evaluation: true # evaluate on episodes of its own; otherwise score the training episodes
extra_copies: false # true lets evaluation open more copies; otherwise it borrows training's
endless_groups: null # true: members end one at a time, and the group never does; null: detect it
global_state: false # critics and mixers also see state() or info["state"]; no policy does
agent_id: false # each agent also sees which one of its behaviour it is, one-hot
share_policy: true # false gives each agent a policy of its own; its group stays one team
kwargs: {} # arguments for the environment's constructor
difficulty: {} # what curriculum=auto may vary, as NAME: {easy: 1, target: 9}

# For a worker or a Unity build that crashes or hangs.
restarts:
  timeout_wait: 60 # seconds with no answer from a worker that count as a hang
  max_lifetime_restarts: 10 # the most restarts of each worker; -1 for no limit
  restarts_rate_limit_n: 3 # the most restarts of a worker within the period; -1 for no limit
  restarts_rate_limit_period_s: 60 # that period, in seconds
