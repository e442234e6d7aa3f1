defaults:
  - shared/learner@_here_
  - shared/rewards@_here_
  - _self_

_target_: pipeline.algos.ppo.PPO
name: ppo
critic: agent # each agent's own value; group (mappo), counterfactual (coma), or your own class
shared_critic: false # the critic uses the policy's body
loss: null # your own subclass of PPOLoss, as package.module.Class

buffer_size: 4096 # transitions between two updates
num_epoch: 4 # passes over them
lambd: 0.95 # the lambda of GAE
time_horizon: null # also cut and bootstrap each agent's return every so many steps
epsilon: 0.2 # the clip range
epsilon_schedule: constant # linear moves it to 0.1
beta: 0.005 # the weight of entropy
beta_schedule: linear # linear falls to 1e-5
normalize_values: true # learn values on the scale of the returns, so that any rewards will do
optimistic_critic: true # at first it values unusual states most, which makes agents explore
max_grad_norm: 1.0
