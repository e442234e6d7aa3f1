defaults:
  - shared/base@_here_
  - _self_

_target_: crowd.Crowd
name: crowd
num_envs: 256 # agents, not groups
members: 2
