# What every algorithm that learns from rewards has. The blocks' keys are in blocks.yaml.
reward_signals:
  extrinsic: {} # the environment's reward; gail, curiosity and rnd can stand beside it
behavioral_cloning: null # adds a cloning loss, once its demo_path is set
self_play: null # true trains against snapshots of the policy
