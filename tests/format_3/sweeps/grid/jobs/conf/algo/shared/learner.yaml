# What every algorithm has.
max_steps: null # this algorithm's budget; by default the run's
summary_freq: null # steps between two points of its curves; by default the run's
init_from: null # a run whose weights it starts from; by default the run's

learning_rate: 1.0e-3 # Adam's learning rate
learning_rate_schedule: linear # linear falls to zero at max_steps, and constant does not
max_grad_norm: null # longer gradients are scaled down to this length
batch_size: 512 # transitions in one gradient step

network:
  hidden_units: 64 # the width of each hidden layer
  num_layers: 2 # the number of hidden layers
  normalize: true # standardise vector observations
  vis_encode_type: simple # for images: simple, nature_cnn, resnet, match3 or fully_connected
  goal_conditioning_type: hyper # with hyper a goal sensor makes the last layer's weights; or none
  encoders: {} # your own encoders by sensor, as NAME: package.module.Class
  memory: null # true adds an LSTM
  deterministic: false # take the likeliest action even in training
