# PPO with the group's value, from an attention critic over its living members.
defaults:
  - ppo
  - _self_

name: mappo
critic: group
