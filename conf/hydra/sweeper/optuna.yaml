# The settings of a search. Set them as in hydra.sweeper.n_trials=50.
defaults:
  - sampler: tpe # or random
  - _self_

n_trials: 20
n_jobs: 1 # trials at once; raise it together with a launcher
params: null # a search space for a config file, as KEY: interval(0, 1)

# A trial is stopped once its best evaluation is below this percentile of the finished trials'
# evaluations at the same step. null lets every trial finish.
pruner:
  percentile: 25 # 50 is the median stopping rule, which also stops many trials that are close
  n_startup_trials: 4 # none is stopped until this many have finished
  warmup: 0.3 # or before this share of its training
