defaults:
  - shared/base@_here_
  - _self_

_target_: unity
name: unity
path: null # the path of a build; with none, wait for Play in the Editor
args: [] # command-line arguments for the build
num_envs: 1 # copies of the build
num_areas: 1 # passed to Unity's TrainingAreaReplicator
separate_evaluation: false # true pauses training for episodes of evaluation

host: null # the address to listen on; by default loopback
base_port: null # worker i gets this + i; by default free ports, or 5004 for the Editor
max_message_mb: 256 # the largest message that the game may send
float_image_order: auto # the order of uncompressed images: chw, hwc, or auto to go by package
critic_sensors: [] # the names of sensors that only critics see
side_channels: [] # your own side channels, as package.module.Class

engine:
  width: 84 # the window's width
  height: 84 # the window's height
  quality_level: 5 # Unity's quality level
  time_scale: 20.0 # how much faster than real time the game runs
  target_frame_rate: -1 # Unity's Application.targetFrameRate
  capture_frame_rate: 60 # Unity's Time.captureFramerate
  no_graphics: false # run builds with no window and no rendering
  no_graphics_monitor: false # graphics for worker 0 only
