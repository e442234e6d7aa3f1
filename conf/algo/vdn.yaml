# VDN (Sunehag et al. 2017): a team's Q is the sum of its members'. With one agent it is DQN.
defaults:
  - qmix
  - _self_

name: vdn
mixer: sum
