name: optuna
best_params:
  ++algo.learning_rate: 0.000515
  ++algo.num_epoch: 2
best_value: 20.5
