"""Teams of unlike members, the global state, and agents that differ though they see the same."""

import numpy as np
import onnxruntime
import pytest
import torch

from helpers import SMALL, advance, learner_of, recent_score, stage, toy, train, trainer, values
from pipeline.algos.base import MinibatchMetrics
from pipeline.data.credit import GroupCredit
from pipeline.errors import PipelineError
from pipeline.nets.lstm import Sequences
from pipeline.runs import checkpoints
from pipeline.runs.journal import curves
from pipeline.system.files import read_json
from team_games import game

QUICK = SMALL + "algo.learning_rate=0.01 "
TEAM = " env.groups=[[porter_0,runner_0]] "
Q = " algo.batch_size=64 algo.buffer_init_steps=0 algo.learning_rate=0.01 algo.exploration_final=0 "
MEMORY = " algo.network.memory={memory_size:8,sequence_length:2} "


def inputs_of(path):
    return {each.name: each.shape[1:] for each in onnxruntime.InferenceSession(path).get_inputs()}


@pytest.mark.parametrize("line", ["algo=coma", "algo=mappo" + MEMORY])
@pytest.mark.slow
def test_unlike_members_learn_as_one_team_and_each_gets_its_own_model(line, said):
    result = train(f"{game('Toll')} {TEAM} {line} {QUICK} max_steps=5000 summary_freq=2000")
    assert result.eval_return > 0.8 and result.steps >= 10000
    assert "porter and runner are one team" in said.text
    porter, runner = (inputs_of(result.folder / f"{name}.onnx") for name in ("porter", "runner"))
    assert (porter["obs_0"], porter["action_masks"], runner["obs_0"]) == ([1], [4], [2])
    assert "obs_1" not in porter | runner and "action_masks" not in runner
    reward = "Environment/Cumulative Reward"
    mean, porter, runner = (
        values(result, whose + reward)[-1] for whose in ("", "porter/", "runner/")
    )
    assert porter < -0.08 and runner > 0.8 and mean == pytest.approx((porter + runner) / 2)
    assert stage(f"stage=evaluate run={result.folder} episodes=20")["eval_return"] > 0.8


@pytest.mark.slow
def test_apart_the_porter_does_not_pay():
    assert recent_score(f"{game('Toll')} algo=coma {QUICK} max_steps=2500") < 0.1


@pytest.mark.parametrize(
    "line",
    [
        "algo=qmix" + Q,
        "algo=vdn" + Q,
        "algo=coma_2018 algo.batch_size=64 algo.buffer_size=64 algo.learning_rate=0.02",
    ],
)
@pytest.mark.slow
def test_the_baselines_train_unlike_members_too(line):
    assert recent_score(f"{game('Gate')} {TEAM} {line} max_steps=1500") > 0.8


@pytest.mark.parametrize("algo", ["coma", "mappo"])
@pytest.mark.slow
def test_agents_that_see_the_same_need_ids_or_policies_of_their_own(algo):
    line = f"{game('Doors')} algo={algo} {QUICK}"
    assert recent_score(f"{line} max_steps=3000") < 0.65
    assert recent_score(f"{line} max_steps=3000 env.agent_id=true") > 0.9
    assert recent_score(f"{line} max_steps=2500 env.share_policy=false") > 0.9


@pytest.mark.parametrize(
    ("line", "behaviors"),
    [
        ("env=dungeon", 3),
        ("env=soccer env.kwargs.ticks=10", 2),
        ("env=vmas env.id=navigation env.kwargs.n_agents=2", 2),
        ("env=gym env.id=lbforaging:Foraging-8x8-2p-2f-v3", 2),
    ],
)
@pytest.mark.slow
def test_every_kind_of_environment_numbers_its_agents_and_keeps_the_team_whole(line, behaviors):
    line += f" algo=coma {SMALL} env.num_envs=2 env.agent_id=true"
    shared, apart = (
        learner_of(advance(trainer(line + more), 300)) for more in ("", " env.share_policy=false")
    )
    assert len(apart.policy.policies) == behaviors
    assert set(map(tuple, shared.table.obs[-1])) == set(map(tuple, np.eye(behaviors)))
    assert (apart.table.obs[-1].argmax(1) == apart.table.obs[0][:, 0]).all()
    assert [GroupCredit(each.table).members.shape[1] for each in (shared, apart)] == [behaviors] * 2


@pytest.mark.parametrize(
    ("task", "line", "loss"),
    [
        ("Lottery", "algo=mappo" + QUICK, "Value"),
        (
            "LotteryInInfos",
            "algo=coma" + QUICK + "env.share_policy=false env.num_workers=2",
            "Value",
        ),
        ("Lottery", "algo=qmix" + Q, "Q"),
        ("Lottery", "algo=coma_2018 algo.batch_size=64 algo.buffer_size=64", "Q"),
    ],
)
@pytest.mark.slow
def test_the_global_state_reaches_critics_and_mixers_and_no_policy(task, line, loss):
    result = train(f"{game(task)} {line} env.global_state=true max_steps=2048 summary_freq=512")
    assert values(result, f"Losses/{loss} Loss")[-1] < 0.05  # Blind, it is 0.125 or more.
    for path in result.folder.glob("agent*.onnx"):
        assert inputs_of(path) == {"obs_0": [1], "action_masks": [2]}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (game("Doors") + "env.global_state=true", "no state\\(\\), and no 'state' in the info"),
        ("env=dungeon env.global_state=true", "env.global_state: dungeon declares no state"),
        (toy("Echo") + "env.agent_id=true", "env.agent_id: Echo does not number its agents"),
        (toy("Echo") + "env.share_policy=false", "env.share_policy: Echo does not number"),
    ],
)
def test_a_setting_that_the_environment_cannot_honour_is_refused(line, message):
    with pytest.raises(PipelineError, match=message):
        trainer(line)


def test_a_users_own_environment_declares_its_state_as_a_sensor():
    assert trainer(toy("Privileged") + "env.global_state=true").behaviors


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("algo=sac", "sac trains one behaviour at a time"),
        ("algo=coma behaviors.runner.learning_rate=0.1", "their settings for learning_rate differ"),
    ],
)
def test_members_that_cannot_have_one_learner_are_told_why(line, reason, said):
    assert trainer(f"{game('Toll')} {TEAM} {line}").behaviors.keys() == {"porter", "runner"}
    assert f"'porter' and 'runner' share a group, but {reason}" in said.text


@pytest.mark.parametrize(
    ("measure", "behavior", "lesson"),
    [
        ("return", "porter", 1),
        ("reward", "runner", 1),
        ("reward", "porter", 0),
        ("reward", "null", 0),
    ],
)
@pytest.mark.slow
def test_a_lesson_goes_by_the_teams_score_or_by_a_members_own_reward(measure, behavior, lesson):
    criteria = f"{{measure:{measure},behavior:{behavior},threshold:0.7,min_lesson_length:20}}"
    lessons = (
        f"[{{name:a,parameters:{{}},completion_criteria:{criteria}}},{{name:b,parameters:{{}}}}]"
    )
    line = f"{game('Gate')} {TEAM} algo=coma {QUICK} max_steps=1000 curriculum.lessons.l={lessons}"
    assert advance(trainer(line)).curriculum.phase == lesson


@pytest.mark.slow
def test_a_members_reward_includes_the_groups():
    criteria = "{measure:reward,behavior:porter,threshold:0.7,min_lesson_length:20}"
    lessons = (
        f"[{{name:a,parameters:{{}},completion_criteria:{criteria}}},{{name:b,parameters:{{}}}}]"
    )
    line = f"{game('Gate')} {TEAM} algo=coma {QUICK} max_steps=1000 env.shared_reward=sum"
    assert advance(trainer(f"{line} curriculum.lessons.l={lessons}")).curriculum.phase == 1


@pytest.mark.slow
def test_teams_of_several_behaviours_play_themselves():
    line = "env=soccer env.num_envs=4 env.kwargs.ticks=12 env.share_policy=false algo=coma "
    result = train(line + SMALL + "algo.self_play={save_steps:200,swap_steps:150} max_steps=600")
    assert "Self-play/ELO" in curves(result.folder)
    assert len(list(result.folder.glob("*.onnx"))) == 2


def test_members_may_differ_in_size_and_a_team_starts_from_a_run_that_trained_them_apart():
    line = f"{game('Gate')} algo=coma {SMALL} behaviors.runner.network.hidden_units=8 max_steps=300"
    apart = train(line)
    for name, policy in trainer(f"{line} {TEAM} init_from={apart.folder}").live_policies.items():
        earlier = checkpoints.read_latest(apart.folder)["policies"][name]["weights"]
        assert policy.width == {"porter": 16, "runner": 8}[name]
        assert torch.equal(policy.logits.weight, earlier["logits.weight"])


def test_a_teammates_actions_do_not_dilute_a_members_loss():
    learner = learner_of(advance(trainer(f"{game('Toll')} {TEAM} algo=mappo {SMALL}"), 200))
    batch, rows = learner.compute_advantages(MinibatchMetrics()), learner.table.transitions()
    batch.advantage[:] = 1
    # The porter has two branches, the runner one continuous value, and the team all three.
    for member, parts, entropy in ((0, slice(1, 3), 2 * np.log(2)), (1, slice(1), 1.419)):
        own = rows[learner.table.obs[0][rows, 0] == member]
        batch.log_probs[own, parts] -= np.log(1.1)
        loss, metrics = learner.loss.policy_loss(batch, Sequences.of(own[:, None]), 0.2, 0.0)
        assert loss.item() == pytest.approx(-1.1, abs=1e-4)
        assert metrics["Policy/Entropy"].item() == pytest.approx(entropy, abs=0.02)


def test_a_resume_cannot_break_up_a_team():
    folder = train(f"{game('Gate')} {TEAM} algo=coma {SMALL} max_steps=40").folder
    for change, message in [
        ("behaviors.runner.beta=0.5", "settings for beta differ"),
        ("env.groups=kind", "would break up"),
    ]:
        with pytest.raises(PipelineError, match=message):
            stage(f"resume={folder} max_steps=80 {change}")


class Doubling(torch.nn.Linear):
    def __init__(self, sensor, hidden_units):
        super().__init__(2, 4)
        self.width = 4


def test_a_members_own_encoder_is_for_its_sensor_alone_in_the_critic_too():
    line = f"{game('Gate')} {TEAM} algo=coma {SMALL} behaviors.runner.network.encoders.observation={__name__}.Doubling"
    critic = learner_of(advance(trainer(line), 300)).critic
    assert [part.width for part in critic.encoder.parts] == [2, 1, 4]


def test_a_behaviour_that_decides_second_is_scored():
    line = "env=pettingzoo env.id=mpe2.simple_speaker_listener_v4.env env.num_envs=2 env.kwargs.max_cycles=3"
    result = train(f"{line} algo=ppo max_steps=8 evaluation.final_episodes=2")
    assert read_json(result.folder / "summary.json")["evaluation"].keys() == {"speaker", "listener"}
