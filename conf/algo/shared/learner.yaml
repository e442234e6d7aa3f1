# What every algorithm has.
max_steps: null # by default the run's
summary_freq: null # by default the run's
init_from: null # by default the run's

learning_rate: 1.0e-3 # Adam's
learning_rate_schedule: linear # linear falls to zero at max_steps; or constant
max_grad_norm: null # longer gradients are scaled down to this length
batch_size: 512 # transitions in one gradient step

network:
  hidden_units: 64
  num_layers: 2
  normalize: true # standardise vector observations
  vis_encode_type: simple # for images: simple, nature_cnn, resnet, match3 or fully_connected
  goal_conditioning_type: hyper # a goal makes the last layer's weights; or none
  encoders: {} # your own, by sensor: NAME: package.module.Class
  memory: null # an LSTM; see blocks.yaml
  deterministic: false # take the likeliest action even in training
