# Difficulty follows success. The other keys are in blocks.yaml.
auto:
  parameters: ${env.difficulty}
