defaults:
  - shared/learner@_here_
  - shared/rewards@_here_
  - _self_

_target_: ppo
name: ppo
learning_rate: 5.0e-4
batch_size: 128
critic: agent # agent (ppo), group (mappo), counterfactual (coma), or your own Critic class
critic_kwargs: null # more arguments for your own critic, as in algo.critic_kwargs.heads=2
shared_critic: false # the critic uses the policy's body
loss: null # your own subclass of PPOLoss, as package.module.Class
loss_kwargs: null # more arguments for it, as in algo.loss_kwargs.weight=2
advantage: null # your own subclass of AdvantageEstimator; by default GAE
advantage_kwargs: null # arguments for it, as in algo.advantage_kwargs.steps=3

buffer_size: 2048 # transitions collected between two updates
num_epoch: 10 # passes over those transitions in each update
lambd: 0.95 # the lambda of GAE
time_horizon: null # also cut and bootstrap each agent's return every so many steps
epsilon: 0.2 # the clip range of the probability ratio
joint_ratio: true # clip one ratio for the whole action; false clips one for each value and branch
epsilon_schedule: constant # constant, or linear to move epsilon to 0.1
beta: 0.005 # the weight of the entropy bonus
beta_schedule: linear # constant, or linear to lower beta to 1e-5
normalize_values: true # learn values on the scale of the returns (PopArt), so any rewards will do
optimistic_critic: true # at first the critic values unusual states most, so agents explore
initial_std: null # the first deviation of a continuous action on -1..1; by default a third
max_action_change: null # the most that a continuous action on -1..1 may move in a decision, on average
max_grad_norm: 1.0
