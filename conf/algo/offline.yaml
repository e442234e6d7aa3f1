# Learns from `demos` and their rewards, with no game. It has sac's settings, but for those of play.
defaults:
  - sac
  - _self_
  - override /env@_global_.env: none

_target_: offline
name: offline
steps_per_update: 32.0 # with no game, this only says how many gradient steps max_steps stands for
n_step: 3
cloning_weight: 0.2 # how hard the policy is held to the recorded actions; more is safer
