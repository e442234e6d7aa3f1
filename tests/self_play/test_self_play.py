import copy
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image

from helpers import SMALL, advance, learner_of, stage, toy, train, trainer, values
from lives import blank
from pipeline.data.episodes import EpisodeTracker
from pipeline.data.step import TERMINATED, TRUNCATED
from pipeline.errors import PipelineError
from pipeline.evaluation.environments import EvalEnvFactory
from pipeline.nets.players import RandomPlayer
from pipeline.self_play.opponents import LEARNER
from pipeline.self_play.sides import Sides
from pipeline.stages.tournament import fit_ratings
from pipeline.system.files import read_json

PLAY = SMALL + "algo.self_play={save_steps:200,swap_steps:100,team_change:400,window:3} "


def pool_of(made):
    return made.behaviors["Toy"].opponents


@pytest.mark.parametrize(
    "algo", ["ppo", "coma", "sac algo.steps_per_update=16 algo.buffer_init_steps=100"]
)
@pytest.mark.slow
def test_self_play_wraps_any_learner_and_beats_its_anchor(algo):
    result = train(
        f"{toy('Duel')} algo={algo} {PLAY} algo.learning_rate=0.01 max_steps=4000 algo.self_play.anchor_share=0.2 summary_freq=1000"
    )
    assert values(result, "Self-play/Wins vs random")[-1] > 0.8
    assert (
        values(result, "Evaluation/Wins")[-1] > 0.8 and values(result, "Self-play/ELO")[-1] > 1210
    )


@pytest.mark.slow
def test_an_asymmetric_game_trains_both_sides():
    result = train(f"{toy('Uneven')} {PLAY} algo.learning_rate=0.01 max_steps=2500")
    scores = read_json(result.folder / "summary.json")["evaluation"]
    assert len(scores) == 2 and all(each["Evaluation/Wins"] > 0.7 for each in scores.values())


def test_a_game_of_one_team_gives_no_wins_and_no_ratings(said):
    result = train(f"{toy('Echo')} {PLAY} max_steps=100")
    assert "only one team" in said.text and "won against" not in said.text
    with pytest.raises(PipelineError, match="two teams"):
        stage(f"stage=tournament run={result.folder} episodes=4")
    assert not list(Path("outputs").glob("*tournament*"))


def test_a_stated_outcome_beats_the_sign_of_the_reward(said):
    line = f"{toy('Duel')} {PLAY} algo.self_play.team_change=1e9 algo.buffer_size=1e4 env.kwargs.rigged="
    assert pool_of(advance(trainer(line + "stated"), 3000)).elo > 1280 and "Both" not in said.text
    assert pool_of(advance(trainer(line + "signed"), 300)).elo < 1200
    assert said.text.count("Both teams lost") == 1


def test_an_opponent_never_changes_in_mid_game_and_a_game_is_rated_once():
    made = trainer(f"env=soccer env.num_envs=8 env.kwargs.ticks=9 {PLAY} algo.self_play.anchors=[]")
    behavior, facing, original = made.behaviors["Soccer"], {}, made.collector.act

    def act(experience, decide):
        step, entry = attrgetter("step", "info")(experience.behaviors["Soccer"])
        players = made.collector.matchmaker.players["Soccer"][step.slot]
        # An agent that has just ended has given its slot to the next game's.
        players[: step.ended] = [facing[episode][1] for episode in entry.episode[: step.ended]]
        for episode, arena, player in zip(entry.episode, step.arena, players, strict=True):
            opponent = None if player == LEARNER else behavior.opponents.opponents.get(player)
            weight = opponent and opponent.player.policy.logits.bias.sum().item()
            first = facing.setdefault(episode, (arena, player, weight))
            assert first[:2] == (arena, player) and (opponent is None or first[2] == weight)
        deciding = players[step.ended :].reshape(8, 2, 2)
        assert ((deciding == LEARNER).all(axis=2).sum(axis=1) == 1).all()
        return original(experience, decide)

    made.collector.act = act
    advance(made, 2000)
    gathered = {name: numbers for name, _, numbers in behavior.metrics.state_dict()["gathered"]}
    assert (
        len(gathered["Self-play/Win Rate"])
        == gathered["Environment/Episodes"].sum()
        == made.collector.trackers["Soccer"].begun / 2 - 8
    )
    assert (
        len({player for _, player, _ in facing.values()}) > 10
        and len(behavior.opponents.opponents) < 9
    )
    assert made.steps == 2 * (made.ticks)  # Only the learning team's decisions are steps.


def test_teams_take_turns_and_only_the_learners_rows_are_stored():
    made = trainer(f"{toy('Duel')} {PLAY} algo.buffer_size=1e4")
    teams = learner_of(advance(made, 1200)).table.obs[0][:, 1]
    assert np.count_nonzero(np.diff(teams)) == 2 and len(teams) == 1200 / 3 * 4 + 16


def test_prioritised_sampling_favours_whoever_still_wins():
    def share(sampling):
        line = f"{toy('Duel')} {PLAY} algo.buffer_size=1e4 algo.self_play={{opponents:['toys:highest'],"
        opponents = pool_of(
            advance(
                trainer(line + f"sampling:{sampling},play_against_latest_model_ratio:0}}"), 2400
            )
        )
        return np.mean([opponents.draw() == opponents.fixed[0] for _ in range(4000)])

    assert share("uniform") == pytest.approx(0.95 / 4, abs=0.03) and share("prioritized") > 0.4


@pytest.mark.parametrize(
    "criteria", ["measure:elo,threshold:1220", "measure:win_rate,threshold:0.6"]
)
def test_lessons_end_on_elo_or_win_rate(criteria):
    lessons = f"curriculum.lessons.l=[{{name:a,parameters:{{}},completion_criteria:{{{criteria}}}}},{{name:b,parameters:{{}}}}]"
    line = f"{toy('Duel')} {PLAY} algo.self_play.team_change=1e9 algo.buffer_size=1e4 {lessons} env.kwargs.rigged="
    assert [advance(trainer(line + how), 900).curriculum.phase for how in ("stated", "signed")] == [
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


@pytest.mark.slow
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


@pytest.mark.parametrize("grouped", [True, False])
@pytest.mark.parametrize("scorer", [0, 1])
def test_a_result_comes_from_the_whole_side(scorer, grouped):
    game = f"{toy('Doubles', 4)} env.kwargs.scorer={scorer} env.kwargs.grouped={grouped}"
    made = trainer(f"{game} {PLAY} algo.self_play.anchors=[] algo.buffer_size=1e4")
    metrics = made.behaviors["Toy"].metrics
    advance(made, 390)
    assert metrics.report()["Self-play/Win Rate"] == 1
    advance(made, 420)
    metrics.report()
    before = pool_of(made).elo
    advance(made, 600)  # Now the other team learns, and its rewards of 0 are losses.
    assert metrics.report()["Self-play/Win Rate"] == 0 and pool_of(made).elo < before - 10

    def anyone(_, spec):
        return RandomPlayer(spec, 0)

    scores = EvalEnvFactory(made.settings.env, {}, 100).play_against(anyone, anyone, 0, 16).scores
    assert scores["Toy"].result == [1.0] * 8 + [0.0] * 8


def test_a_side_is_judged_by_members_that_ended_earlier_if_the_last_tell_nothing():
    tracker, sides = EpisodeTracker(), Sides()
    more = {"arena": 0, "team": [0, 0, 1]}
    steps = [
        blank([0, 1, 2], **more),
        blank([0], arena=0, status=TERMINATED, reward=1),
        blank([1, 2], arena=0, team=[0, 1], status=TRUNCATED),
    ]
    results = [sides.record({"Toy": (step, tracker.record(step))}).results for step in steps]
    assert results == [{}, {}, {0: 1.0, 1: 0.0}]


def test_a_win_against_an_equal_moves_both_ratings_by_half_of_k():
    game = f"{toy('Doubles', 1)} env.kwargs.scorer=0 env.kwargs.grouped=true"
    opponents = pool_of(advance(trainer(f"{game} {PLAY} algo.self_play.anchors=[]"), 2))
    half = opponents.settings.elo_k / 2
    assert opponents.elo == 1200 + half
    assert sorted(each.rating for each in opponents.opponents.values()) == [1200 - half, 1200]


def test_the_favourite_gains_less_from_a_win():
    game = f"{toy('Doubles', 1)} env.kwargs.scorer=0 env.kwargs.grouped=true"
    made = trainer(f"{game} {PLAY} algo.self_play.anchors=[]")
    made.tick()
    pool_of(made).elo = 1600.0
    opponents = pool_of(advance(made, 2))
    assert opponents.elo == pytest.approx(1600 + opponents.settings.elo_k / 11)


def test_opponents_in_one_group_are_called_out(said):
    advance(trainer(f"env=pettingzoo env.id=pettingzoo.classic.rps_v2 {SMALL}"), 1500)
    assert said.text.count("env.groups") == 1


def test_a_new_copy_takes_over_a_retired_ones_graphs_with_the_learners_weights(monkeypatch):
    monkeypatch.setattr("pipeline.nets.players._PATIENCE", 2)
    made = advance(trainer(f"{toy('Duel')} {PLAY} algo.learning_rate=0.01"), 1500)
    pool, policy = pool_of(made), learner_of(made).policy
    pool.refresh(pool.steps + 100, set)
    actor, obs = pool.player(pool.latest), torch.ones(2, *policy.spec.sensors[0].shape)
    assert actor.traced.traced and len(pool._retired) < 5
    for _ in range(4):
        outputs, _ = actor._step([obs.numpy()], np.zeros((2, 0), np.float32))
        assert_allclose(outputs, policy.step([obs], torch.zeros(2, 0))[0].detach(), atol=1e-5)


def test_a_resume_knows_which_retired_copies_had_graphs(monkeypatch):
    monkeypatch.setattr("pipeline.nets.players._PATIENCE", 2)
    made = advance(trainer(f"{toy('Duel')} {PLAY}"), 1500)
    pools = [pool_of(made), pool_of(trainer(f"{toy('Duel')} {PLAY}"))]
    pools[1].load_state_dict(copy.deepcopy(pools[0].state_dict()))
    for pool in pools:
        pool.refresh(pool.steps + 100, set)
    whole, resumed = (pool.player(pool.latest).traced.state_dict() for pool in pools)
    assert whole["traced"] and whole == resumed
