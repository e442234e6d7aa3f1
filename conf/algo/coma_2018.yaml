# The COMA of Foerster et al. (2018): a central Q, and a baseline that sums over an agent's choices.
defaults:
  - shared/learner@_here_
  - shared/rewards@_here_
  - _self_

_target_: coma_2018
name: coma_2018
learning_rate: 3.0e-3
max_grad_norm: 10.0
batch_size: 256 # transitions in one gradient step of the critic

buffer_size: 512 # transitions collected for each gradient step of the policy
num_epoch: 2 # the critic's passes over those transitions
lambd: 0.8 # the lambda of TD(lambda)
target_update_interval: 20 # the critic's gradient steps between two copies to its target network
beta: 0.005 # the weight of the entropy bonus
beta_schedule: linear # constant, or linear to lower beta to 1e-5
scale_rewards: true # learn values on a scale that follows the rewards, so that any units will do
