# The tree-structured Parzen estimator. The class's other arguments can be added with a +.
_target_: optuna.samplers.TPESampler
seed: 0
n_startup_trials: 6 # random trials before the sampler uses the scores
