defaults:
  - pettingzoo
  - _self_

id: mpe2.simple_spread_v4
