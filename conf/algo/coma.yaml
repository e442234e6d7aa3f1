# MAPPO with a counterfactual baseline for each agent. Unity developed it as COMA, and ships it as
# MA-POCA. It is not the COMA of Foerster et al. (2018).
defaults:
  - ppo
  - _self_

name: coma
critic: counterfactual
