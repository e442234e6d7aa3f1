# Needs pip install ".[vmas]".
defaults:
  - shared/base@_here_
  - _self_

_target_: vmas
name: vmas
num_envs: 60

id: navigation # a scenario's name, or its Python file
kwargs: # for vmas.make_env and the scenario
  max_steps: 100 # the time limit
