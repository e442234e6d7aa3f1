# A lesson keeps the parameters that it does not set. The criteria's defaults are in blocks.yaml.
lessons:
  dungeon:
    - name: a sleeping dragon
      parameters: {size: 4, dragon_speed: 0, dragon_cunning: 0}
      completion_criteria: &escapes {measure: group_reward, threshold: 0.8, min_lesson_length: 200}
    - name: a roaming dragon
      parameters:
        size: 6
        dragon_speed: {sampler_type: uniform, min_value: 0.1, max_value: 0.5}
      completion_criteria: *escapes
    - name: a wary dragon
      parameters: {size: 8, dragon_speed: 0.5, dragon_cunning: 0.25}
      completion_criteria: *escapes
    - name: the full dungeon
      parameters:
        size: ${env.kwargs.size}
        dragon_speed: ${env.kwargs.dragon_speed}
        dragon_cunning: ${env.kwargs.dragon_cunning}
