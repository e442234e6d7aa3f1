# env.id is a module (mpe2.simple_spread_v4), a class, or a registry id (classic/connect_four-v3).
defaults:
  - shared/base@_here_
  - shared/third_party@_here_
  - _self_

_target_: pettingzoo
name: pettingzoo
