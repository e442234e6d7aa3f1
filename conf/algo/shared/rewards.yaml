# What every algorithm that learns from rewards has. The blocks' keys are in blocks.yaml.
reward_signals:
  extrinsic: {} # also: gail, curiosity, rnd
behavioral_cloning: null
self_play: null
