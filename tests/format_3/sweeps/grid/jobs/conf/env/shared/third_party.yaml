# What Gymnasium and PettingZoo environments have.
id: null # a registered id, as Id or module:Id; a class or a function; or a PettingZoo module
# Applied in order to every copy, as [pkg.Wrapper, {_target_: pkg.Other, size: 4}]. null is none,
# except that an Atari game then gets its usual preprocessing.
wrappers: null
# Who forms a group: kind (agents of one behaviour), none, or lists of names, [[a_0,a_1],[b_0]].
# auto is kind, except that in a turn-based game it is none. Each group is a team.
groups: auto
shared_reward: none # sum or mean turns the members' rewards into one reward for the group
entities: [] # observations that are lists of entities, [most, features], with unused rows zero
goals: [] # observations that are goals
images: [] # observations to read as images, whatever their bounds
vectors: [] # observations to read as one vector each
ignore: [] # observations to leave out
most_entities: 20 # the longest that a Sequence or a Graph's list of nodes can be
action_limit: 5.0 # how far an action with no bound may go; null gives it a range of width 2
# Recognise images of floats, stacks of frames, grids of codes, and a team with one reward. With
# false, only bytes are images.
detect: true
normalize_in_model: true # the model does the work of a NormalizeObservation wrapper
options: {} # for the game's reset(); a lesson can set any that is named here
lessons_remake: true # a lesson on a constructor's argument makes the game again; false sets the attribute
seed_every_episode: false # true gives each reset a new seed, and not only the first
seed_limit: 2147483648 # the seeds that the game gets are below this
statistics: [] # keys of an episode's last `info` to log, which can also end lessons
