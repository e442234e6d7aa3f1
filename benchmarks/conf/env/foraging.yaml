defaults:
  - gym
  - _self_

id: lbforaging:Foraging-5x5-2p-1f-v3
