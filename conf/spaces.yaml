# What search=optuna tries for each algorithm, by its key under `algo`. A list is a set of choices.
# A key that has one value on the command line keeps it. If any key has several values there, only
# those keys are searched.
ppo: &on_policy
  learning_rate: tag(log, interval(1e-4, 1e-2))
  beta: tag(log, interval(1e-4, 5e-2))
  lambd: interval(0.8, 0.99)
  num_epoch: [2, 4, 10]
  batch_size: [128, 256, 512, 1024]
  buffer_size: [1024, 2048, 4096, 8192, 16384]
mappo: *on_policy
coma: *on_policy
coma_2018:
  learning_rate: tag(log, interval(3e-4, 1e-2))
  beta: tag(log, interval(1e-4, 5e-2))
  lambd: interval(0.6, 0.95)
  target_update_interval: [5, 20, 150]
  buffer_size: [256, 512, 2048]
qmix: &value_decomposition
  learning_rate: tag(log, interval(1e-4, 3e-3))
  exploration_fraction: interval(0.05, 0.5)
  target_update_interval: [25, 100, 400]
  n_step: [1, 3, 5]
  buffer_size: [10000, 50000, 250000]
vdn: *value_decomposition
sac: &soft
  learning_rate: tag(log, interval(1e-4, 3e-3))
  tau: tag(log, interval(0.002, 0.05))
  init_entcoef: tag(log, interval(0.002, 0.5))
  n_step: [1, 3, 5]
  batch_size: [64, 128, 256]
  buffer_size: [10000, 50000, 250000]
masac: *soft
bc:
  learning_rate: tag(log, interval(1e-4, 1e-2))
  network.hidden_units: [64, 128, 256]
  batch_size: [32, 128, 512]
