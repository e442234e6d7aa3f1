from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from helpers import SMALL, advance, learner_of, stage, toy, train, trainer, values
from pipeline.errors import PipelineError
from pipeline.files import read_json
from pipeline.stages.tournament import fit_ratings
from pipeline.training.opponents import LEARNER

PLAY = SMALL + "algo.self_play={save_steps:200,swap_steps:100,team_change:400,window:3} "


def roster_of(made):
    return made.behaviors["Toy"].roster


@pytest.mark.parametrize(
    "algo", ["ppo", "coma", "sac algo.steps_per_update=16 algo.buffer_init_steps=100"]
)
def test_self_play_wraps_any_learner_and_beats_its_anchor(algo):
    result = train(
        f"{toy('Duel')} algo={algo} {PLAY} algo.learning_rate=0.01 max_steps=4000 algo.self_play.anchor_share=0.2 summary_freq=1000"
    )
    assert values(result, "Self-play/Wins vs random")[-1] > 0.8
    assert (
        values(result, "Evaluation/Wins")[-1] > 0.8 and values(result, "Self-play/ELO")[-1] > 1210
    )


def test_an_asymmetric_game_trains_both_sides():
    result = train(f"{toy('Uneven')} {PLAY} algo.learning_rate=0.01 max_steps=2500")
    scores = read_json(result.folder / "summary.json")["evaluation"]
    assert len(scores) == 2 and all(each["Evaluation/Wins"] > 0.7 for each in scores.values())


def test_a_game_of_one_team_gives_no_wins_and_no_ratings(said):
    result = train(f"{toy('Echo')} {PLAY} max_steps=100")
    assert "only one team" in said.text and "won against" not in said.text
    with pytest.raises(PipelineError, match="two teams"):
        stage(f"stage=tournament run={result.folder} episodes=4")


def test_a_stated_outcome_beats_the_sign_of_the_reward(said):
    line = f"{toy('Duel')} {PLAY} algo.self_play.team_change=1e9 algo.buffer_size=1e4 env.kwargs.rigged="
    assert roster_of(advance(trainer(line + "stated"), 3000)).elo > 1280 and "Both" not in said.text
    assert roster_of(advance(trainer(line + "signed"), 300)).elo < 1200
    assert said.text.count("Both teams lost") == 1


def test_an_opponent_never_changes_in_mid_game_and_a_game_is_rated_once():
    made = trainer(f"env=soccer env.num_envs=8 env.kwargs.ticks=9 {PLAY} algo.self_play.anchors=[]")
    behavior, facing, original = made.behaviors["Soccer"], {}, made.behaviors["Soccer"].act

    def act(step, entry, players):
        for episode, arena, player in zip(entry.episode, step.arena, players, strict=True):
            opponent = None if player == LEARNER else behavior.roster.opponents.get(player)
            weight = opponent and opponent.player.policy.logits.bias.sum().item()
            first = facing.setdefault(episode, (arena, player, weight))
            assert first[:2] == (arena, player) and (opponent is None or first[2] == weight)
        deciding = players[step.ended :].reshape(8, 2, 2)
        assert ((deciding == LEARNER).all(axis=2).sum(axis=1) == 1).all()
        return original(step, entry, players)

    behavior.act = act
    advance(made, 2000)
    gathered = {name: numbers for name, _, numbers in behavior.tally.state_dict()["gathered"]}
    assert (
        len(gathered["Self-play/Win Rate"])
        == gathered["Environment/Episodes"].sum()
        == behavior.ledger.begun / 2 - 8
    )
    assert (
        len({player for _, player, _ in facing.values()}) > 10
        and len(behavior.roster.opponents) < 9
    )
    assert made.steps == 2 * (made.ticks)  # Only the learning team's decisions are steps.


def test_teams_take_turns_and_only_the_learners_rows_are_stored():
    made = trainer(f"{toy('Duel')} {PLAY} algo.buffer_size=1e4")
    teams = learner_of(advance(made, 1200)).table.obs[0][:, 1]
    assert np.count_nonzero(np.diff(teams)) == 2 and len(teams) == 1200 / 3 * 4 + 16


def test_prioritised_sampling_favours_whoever_still_wins():
    def share(sampling):
        line = f"{toy('Duel')} {PLAY} algo.buffer_size=1e4 algo.self_play={{opponents:['toys:highest'],"
        roster = roster_of(
            advance(
                trainer(line + f"sampling:{sampling},play_against_latest_model_ratio:0}}"), 2400
            )
        )
        return np.mean([roster.draw() == roster.guests[0] for _ in range(4000)])

    assert share("uniform") == pytest.approx(0.95 / 4, abs=0.03) and share("prioritized") > 0.4


@pytest.mark.parametrize(
    "criteria", ["measure:elo,threshold:1220", "measure:win_rate,threshold:0.6"]
)
def test_lessons_end_on_elo_or_win_rate(criteria):
    lessons = f"curriculum.lessons.l=[{{name:a,parameters:{{}},completion_criteria:{{{criteria}}}}},{{name:b,parameters:{{}}}}]"
    line = f"{toy('Duel')} {PLAY} algo.self_play.team_change=1e9 algo.buffer_size=1e4 {lessons} env.kwargs.rigged="
    assert [advance(trainer(line + how), 900).curriculum.stage for how in ("stated", "signed")] == [
        1,
        0,
    ]
    with pytest.raises(PipelineError, match="needs algo.self_play"):
        trainer(f"{toy('Duel')} {lessons}")


def test_fitted_ratings_recover_the_true_ones():
    true = np.array([1000.0, 1150, 1450])
    games = 1e5 * (1 - np.eye(3))
    points = games / (1 + 10 ** (np.subtract.outer(true, true) / -400))
    np.testing.assert_allclose(fit_ratings(points, games), true, atol=0.5)


def test_a_tournament_ranks_checkpoints_and_other_players():
    line = "max_steps=2400 checkpoint_interval=1200 algo.learning_rate=0.003"
    run = train(f"{toy('Duel')} {PLAY} {line}").folder
    folder = stage(f"stage=tournament run={run} players=['toys:highest'] episodes=200")["folder"]
    ratings = read_json(Path(folder, "tournament.json"))["ratings"]
    assert sorted(ratings, key=lambda name: ratings[name]["rating"]) == [
        "random",
        "step 1,200",
        "step 2,400",
        "toys:highest",
    ]
    assert all(each["low"] < each["rating"] < each["high"] for each in ratings.values())
    assert Image.open(f"{folder}/tournament.png").width > 300
