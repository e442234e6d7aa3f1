# MAPPO with a counterfactual baseline for each agent. ML-Agents ships it as MA-POCA.
defaults:
  - ppo
  - _self_

name: coma
critic: counterfactual
