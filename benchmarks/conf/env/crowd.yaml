defaults:
  - shared/base@_here_
  - _self_

_target_: crowd.Crowd
name: crowd
num_envs: 256 # agents, not groups
members: 2
period: 1 # each agent decides once in so many ticks, and they take turns
