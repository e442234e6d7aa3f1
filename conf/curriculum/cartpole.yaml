# For env=gym env.id=CartPole-v1. A parameter is set as an attribute of the unwrapped environment.
lessons:
  pole:
    - name: long and slow
      parameters: {length: 1.0}
      completion_criteria: {measure: reward, threshold: 150, min_lesson_length: 30}
    - name: any length
      parameters:
        length: {sampler_type: uniform, min_value: 0.3, max_value: 1.0}
      completion_criteria: {measure: reward, threshold: 300, min_lesson_length: 30}
    - name: short and quick
      parameters: {length: 0.25}
