# env.id is a Gymnasium id, such as CartPole-v1, module:Id, or a class or function.
defaults:
  - shared/base@_here_
  - shared/third_party@_here_
  - _self_

_target_: gym
name: gym
