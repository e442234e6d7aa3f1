# @package _global_
# With fewer copies each plays more episodes in a row, so a mistake is corrected sooner.
env: {num_envs: 4}
