defaults:
  - shared/base@_here_
  - _self_

_target_: dungeon
name: dungeon
num_envs: 64
extra_copies: true

# The parameters' values wherever the curriculum sets none.
kwargs:
  size: 9 # the room's side
  dragon_speed: 0.6 # the chance that it moves in a tick
  dragon_cunning: 0.5 # the chance that a move is away from the nearest agent
  ticks_per_cell: 4 # the time limit is this times the size

difficulty:
  size: {easy: 4, target: "${env.kwargs.size}"} # its range under curriculum=auto
  dragon_speed: {easy: 0, target: "${env.kwargs.dragon_speed}"} # the same
  dragon_cunning: {easy: 0, target: "${env.kwargs.dragon_cunning}"} # the same
