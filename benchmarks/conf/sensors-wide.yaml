# The player's sensors-ppo, at ML-Agents' default width.
behaviors:
  Sensors:
    trainer_type: ppo
    hyperparameters: {batch_size: 128, buffer_size: 1024, learning_rate: 0.001, beta: 0.001, num_epoch: 3}
    network_settings: {hidden_units: 128, num_layers: 2, vis_encode_type: simple, goal_conditioning_type: hyper}
    time_horizon: 16
    max_steps: 15000
    summary_freq: 5000
