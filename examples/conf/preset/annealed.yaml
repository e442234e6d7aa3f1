# @package _global_
# Schedules of your own: python -m pipeline --config-dir conf preset=annealed
defaults:
  - override /curriculum: none

curriculum:
  parameters: {size: 4}
schedules:
  algo:
    learning_rate: {cosine: 1.0e-5} # from algo.learning_rate to this, at the end of the budget
    beta: {points: [[10000, 0.02], [100000, 0.0]]} # from algo.beta, through these steps and values
  curriculum:
    parameters:
      size: {linear: 9} # the room grows, and the evaluation plays the last size
