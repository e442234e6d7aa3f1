# To train it with self-play: preset=soccer.
defaults:
  - shared/base@_here_
  - _self_

_target_: soccer
name: soccer
num_envs: 256
extra_copies: true

kwargs:
  goal_width: 0.56 # the pitch is 2 long and 1.24 wide
  ticks: 150 # the time limit
