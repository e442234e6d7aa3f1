"""What is stored and scored of an awkward game is what a plain loop over it sees."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import scripted
from helpers import learner_of, trainer
from scripted import EPISODES, Log

COPIES = 3
GAMES = {
    "one by one": ("env=gym env.id=scripted.Single", scripted.Single, scripted.play_single),
    **{
        mode: (
            f"env=gym env.id=scripted.batch env.kwargs.mode={mode}",
            scripted.Single,
            scripted.play_single,
        )
        for mode in ("NextStep", "SameStep", "Disabled")
    },
    **{
        f"{game.__name__}, groups={groups}": (
            f"env=pettingzoo env.id=scripted.{game.__name__} env.groups={groups}",
            game,
            play,
        )
        for game, play in [
            (scripted.Together, scripted.play_together),
            (scripted.InTurns, scripted.play_in_turns),
        ]
        for groups in ("none", "kind")
    },
}


def trained_on(line, script):
    """The actions by their moments, the transitions, and the scores."""
    scripted.copies = itertools.count()
    line += f" env.kwargs.script={script} env.num_envs={COPIES} env.endless_groups=false"
    made = trainer(f"algo=ppo algo.network.hidden_units=4 evaluation.final_episodes=999 {line}")
    for _ in range(9 * EPISODES):
        made.tick()
    table = learner_of(made).table
    moments = list(map(tuple, table.obs[0].tolist()))
    actions, transitions = {}, []
    for row in table.transitions():
        after = table["next"][row]
        actions[moments[row]] = table["discrete"][row, 0]
        reward = round(float(table["reward"][after]), 3)
        transitions.append((moments[row], moments[after], reward, table["status"][after]))
    (behavior,) = made.behaviors.values()
    return actions, transitions, list(behavior.recent)


@pytest.mark.parametrize("kind", GAMES)
@settings(max_examples=16)
@given(script=st.integers(0, 2**31))
def test_transitions_and_scores_are_those_of_a_plain_loop(kind, script):
    line, game, play = GAMES[kind]
    actions, transitions, scores = trained_on(line, script)
    log = Log(actions)
    for copy in range(COPIES):
        play(game(script, copy), log)

    # Until a game has paid one of its dead, nothing says that their ends should wait.
    warns = game is scripted.Together and game(script, 0).pays_late
    episodes = range(warns, EPISODES)
    ours, plain = (
        [t for t in each if t[0][1] in episodes] for each in (transitions, log.transitions())
    )
    assert sorted(ours) == sorted(plain)
    if warns and "none" in kind:
        for life in log.lives:
            if (
                life[0][0][1] == 0 and life[-1][0][2] == 1
            ):  # The one that died in the first episode.
                life[-1][1] = next(t[2] for t in transitions if t[1] == life[-1][0])
    assert sorted(scores) == pytest.approx(sorted(log.scores("kind" in kind)), abs=1e-3)
