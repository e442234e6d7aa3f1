# MAPPO with a counterfactual baseline for each agent. Unity developed it as COMA, and ships it as
# MA-POCA. The COMA of Foerster et al. (2018) is coma_2018.
defaults:
  - mappo
  - _self_

name: coma
critic: counterfactual
