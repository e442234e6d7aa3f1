# What Gymnasium and PettingZoo environments have.
id: null # a Gymnasium id, or a PettingZoo module, class or registry id
# Who forms a group: kind (agents of one behaviour), none, or lists of names, [[a_0,a_1],[b_0]].
# auto is kind, except that in a turn-based game it is none. Each group is a team.
groups: auto
shared_reward: none # sum or mean turns the members' rewards into one reward for the group
entities: [] # observations that are lists of entities, [most, features], with unused rows zero
goals: [] # observations that are goals
statistics: [] # keys of an episode's last `info` to log, which can also end lessons
