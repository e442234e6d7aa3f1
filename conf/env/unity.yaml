defaults:
  - shared/base@_here_
  - _self_

_target_: pipeline.envs.unity.worker.make
name: unity
path: null # a build; with none, wait for Play in the Editor
args: [] # for the build
num_envs: 1 # copies of the build
num_areas: 1 # passed to Unity's TrainingAreaReplicator
separate_evaluation: false # true launches more copies of the build for each evaluation

host: null # the address to listen on; by default loopback
base_port: null # worker i gets this + i; by default free ports, or 5004 for the Editor
max_message_mb: 256
float_image_order: auto # of uncompressed images declared as [C, H, W]: chw, hwc, or by package
side_channels: [] # your own classes, as package.module.Class

engine:
  width: 84 # of the window
  height: 84
  quality_level: 5
  time_scale: 20.0
  target_frame_rate: -1
  capture_frame_rate: 60
  no_graphics: false
  no_graphics_monitor: false # graphics for worker 0 only
