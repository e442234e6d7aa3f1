# PPO with the group's value, from an attention critic over its living members.
defaults:
  - ppo
  - _self_

name: mappo
critic: group
# A group's critic costs more and a group's reward is noisier, so it takes fewer and larger steps.
learning_rate: 2.0e-3
batch_size: 512
buffer_size: 4096
num_epoch: 4
joint_ratio: false
