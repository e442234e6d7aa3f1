defaults:
  - shared/base@_here_
  - _self_

_target_: my_project.environment.Line
name: line
length: 6
