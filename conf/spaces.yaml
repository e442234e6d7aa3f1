# What search=optuna tries for each algorithm. A key that is given on the command line is left as
# it is, and if any is given as a sweep there, only those are searched.
ppo: &clipped
  algo.learning_rate: tag(log, interval(1e-4, 1e-2))
  algo.beta: tag(log, interval(1e-4, 5e-2))
  algo.lambd: interval(0.8, 0.99)
  algo.num_epoch: choice(2, 4, 8)
  algo.batch_size: choice(128, 256, 512, 1024)
mappo: *clipped
coma: *clipped
sac:
  algo.learning_rate: tag(log, interval(1e-4, 3e-3))
  algo.tau: tag(log, interval(0.002, 0.05))
  algo.init_entcoef: tag(log, interval(0.01, 1.0))
  algo.n_step: choice(1, 3, 5)
  algo.batch_size: choice(64, 128, 256)
bc:
  algo.learning_rate: tag(log, interval(1e-4, 1e-2))
  algo.network.hidden_units: choice(64, 128, 256)
  algo.batch_size: choice(32, 128, 512)
