# Difficulty follows success. Give curriculum.auto.parameters, unless spans/ has the environment's.
defaults:
  - optional spans@auto.parameters: ${env}
  - _self_

auto: {} # its other keys are in blocks.yaml
