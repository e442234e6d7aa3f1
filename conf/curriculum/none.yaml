# The environment as it comes, from the first step.
lessons: {}
