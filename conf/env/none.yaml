# @package _global_
# For offline cloning, which needs no environment.
env: null
