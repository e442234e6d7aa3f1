# Needs pip install ".[vmas]".
defaults:
  - shared/base@_here_
  - _self_

_target_: vmas
name: vmas
num_envs: 60
extra_copies: true

id: navigation # a scenario's name, or its Python file
# sum or mean turns the members' rewards into one reward for the group. auto is mean where some
# random play shows that they all get the same one, and otherwise none.
shared_reward: auto
kwargs: # for vmas.make_env and the scenario
  max_steps: 100 # the time limit
