defaults:
  - shared/base@_here_
  - _self_

_target_: baton
name: baton
num_envs: 64
extra_copies: true

kwargs:
  size: 5 # the room's side
  ticks: 60 # the time limit
  upkeep: 0.02 # what each agent beyond the first costs in a tick
