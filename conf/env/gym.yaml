# env.id is a Gymnasium id, such as CartPole-v1, or module:Id for one from another package.
defaults:
  - shared/base@_here_
  - shared/third_party@_here_
  - _self_

_target_: pipeline.envs.gym.make
name: gym
