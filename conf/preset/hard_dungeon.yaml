# @package _global_
# A large room and a quick, wary dragon, where chance alone hardly ever escapes.
defaults:
  - override /env: dungeon
  - override /algo: coma

max_steps: 250000
evaluation: {interval: 10000, episodes: 100, target: 0.9}
report: {target: 0.9}
env:
  kwargs: {size: 20, dragon_speed: 0.8, dragon_cunning: 0.7}
algo:
  learning_rate: 1.0e-3
