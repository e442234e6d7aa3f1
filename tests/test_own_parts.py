"""A researcher's own mixer, advantage estimator, loss with parameters, and schedules."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import pipeline
from helpers import (
    QUIET,
    ROOT,
    SMALL,
    SteerAt,
    StopAt,
    advance,
    learner_of,
    recent_score,
    settings,
    stage,
    toy,
    train,
    trainer,
    untimed,
    values,
    weights,
)
from pipeline.algos.advantages import AdvantageEstimator
from pipeline.algos.ppo_loss import PPOLoss
from pipeline.algos.sac import SAC, SACSettings
from pipeline.errors import PipelineError, StoppedError
from pipeline.nets.mixers import Mixer
from pipeline.runs.journal import curves
from pipeline.runs.tasks import Task
from pipeline.runs.trust import names_in
from pipeline.settings import Steerable
from pipeline.training.warm_start import _load_adam

MIXER = "algo=qmix algo.mixer=my_project.mixer.AttentionMixer algo.buffer_init_steps=64 algo.steps_per_update=8 algo.network.hidden_units=16 "
ADVANTAGE = " algo.advantage=my_project.advantage.NStep "
AUXILIARY = " algo.loss=my_project.auxiliary.ReturnPrediction "


def test_the_examples_mixer_is_trained_traced_and_learns():
    made = trainer(
        f"{toy('Echo')} {MIXER} algo.mixer_kwargs.units=5 algo.learning_rate=0.01 max_steps=1500"
    )
    learner = learner_of(made)
    before = learner.mixer.score[0].weight.clone()
    advance(made)
    assert before.shape == (5, 2) and (learner.mixer.score[0].weight != before).any()
    assert learner.traced.traced and not learner.traced.is_plain
    assert np.mean(made.behaviors["Toy"].recent) > 0.9


class Unmixed(Mixer):
    def forward(self, q, present, obs):
        return q


class Spiteful(Mixer):
    def forward(self, q, present, obs):
        return -(q * present).sum(1)


class Noting(Mixer):
    def forward(self, q, present, obs):
        self.latest = q * present
        return self.latest.sum(1)


def test_a_mixer_may_keep_a_tensor_of_its_latest_pass():
    made = trainer(f"{toy('Echo')} {MIXER} algo.mixer={__name__}.Noting max_steps=2500")
    assert learner_of(advance(made)).adam.steps > 256


class Flat(AdvantageEstimator):
    def __call__(self, estimates):
        return estimates.returns[:, 0]


class Contrary(AdvantageEstimator):
    def __call__(self, estimates):
        return -super().__call__(estimates)


class Forgetful(PPOLoss):
    trained = ("head",)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("algo=qmix algo.mixer=bonded", "algo.mixer: .*Did you mean 'bounded'"),
        ("algo=qmix algo.mixer_kwargs.units=3", "algo.mixer_kwargs: .*'units'"),
        (
            f"{MIXER} algo.mixer={__name__}.Unmixed",
            "Unmixed.forward must return one Q for each moment",
        ),
        (f"{MIXER} algo.mixer={__name__}.Spiteful", "Spiteful: the team's Q falls as a member's"),
        ("algo.advantage=my_project.loss.PenaltyLoss", "algo.advantage: .*AdvantageEstimator"),
        (f"{ADVANTAGE} algo.advantage_kwargs.n=1", "algo.advantage_kwargs: .*'n'"),
        (f"{SMALL} algo.advantage={__name__}.Flat", r"Flat must return \[rows, streams\]"),
        (f"algo.loss={__name__}.Forgetful", "Forgetful.trained names 'head'"),
        ("schedules.algo.batch_size.linear=1", "schedules.algo.batch_size: only a number that"),
        ("schedules.curriculum.parameters.sise.linear=1", "its first value"),
        ("schedules.algo.beta.linear=-1", "schedules.algo.beta: .*greater than or equal to 0"),
        ("schedules.algo.beta=0", "schedules.algo.beta: a schedule is KEY.linear=END"),
        ("schedules.algo.beta.cosin=0", "a schedule is"),
        ("schedules.algo.beta.points=[[9,1],[5,0]]", "steps that rise"),
        ("schedules.algo.beta={linear:0,cosine:0}", "two schedules"),
        ("schedules.algo.beta.cosine=0 algo.beta_schedule=linear", "takes its place"),
    ],
)
def test_a_mistake_is_named(line, message):
    with pytest.raises(PipelineError, match=message):
        advance(trainer(toy("Echo") + line), 600)


def test_a_fetched_run_may_not_import_a_mixer_or_an_estimator():
    assert list(names_in(settings(MIXER).plain())) == ["my_project.mixer.AttentionMixer"]
    assert list(names_in(settings(ADVANTAGE).plain())) == ["my_project.advantage.NStep"]
    assert not list(names_in(settings("algo=qmix").plain()))


def test_the_policy_follows_the_estimator():
    line = f"{toy('Echo')} algo=ppo {SMALL} algo.learning_rate=0.01 max_steps=2000 "
    assert recent_score(line + ADVANTAGE) > 0.9
    assert recent_score(f"{line} algo.advantage={__name__}.Contrary") < 0.1


@pytest.mark.parametrize(("steps", "lambd"), [(1, 0), (200, 1)])
def test_the_examples_estimator_meets_gae_at_both_ends(steps, lambd):
    def advantages(more):
        learner = learner_of(advance(trainer(f"env.num_envs=2 algo.lambd={lambd} {more}"), 400))
        values = learner.estimate_values(0)
        return values.advantage[learner.table.transitions()]

    assert_allclose(
        advantages(f"{ADVANTAGE} algo.advantage_kwargs.steps={steps}"), advantages(""), atol=1e-4
    )


def test_a_loss_trains_its_own_parameters_knows_the_step_and_is_traced():
    made = trainer(f"{toy('Recall')} algo=ppo {SMALL} {AUXILIARY} max_steps=1024")
    learner = learner_of(made)
    before = learner.loss.head.weight.clone()
    advance(made, 600)
    assert (learner.loss.head.weight != before).all()
    assert learner.traced.traced and not learner.traced.is_plain
    # Its updates were at a quarter and a half of the budget.
    assert made.behaviors["Toy"].metrics.report()["Auxiliary/Weight"] == pytest.approx(
        0.5 * (0.75 + 0.5) / 2
    )


def stopped_and_resumed(line, step):
    with pytest.raises(StoppedError):
        pipeline.train(*(QUIET + line).split(), output_dir="halves", callbacks=[StopAt(step)])
    (folder,) = (each.parent for each in Path("halves").glob("*/config.yaml"))
    stage(f"resume={folder}")
    return folder


def test_a_losss_parameters_resume_exactly_and_a_resume_can_change_the_loss():
    line = f"{toy('Recall')} algo=ppo {SMALL} {AUXILIARY} max_steps=1024"
    folder = stopped_and_resumed(line, 600)
    assert torch.equal(weights(folder), weights(train(line).folder))
    assert stage(f"resume={folder} algo.loss=null max_steps=1300")["steps"] >= 1300
    assert stage(f"resume={folder} {AUXILIARY} max_steps=1600")["steps"] >= 1600


SCHEDULED = f"{toy('Graded')} algo=ppo {SMALL} max_steps=2048 summary_freq=256 curriculum.parameters.level=1 algo.learning_rate=1e-3 algo.beta=0.01 schedules.algo.learning_rate.cosine=2e-4 schedules.algo.beta.points=[[512,0.03],[1024,0]] schedules.curriculum.parameters.level.linear=9 "


def test_schedules_reach_the_learner_and_the_game():
    result = train(SCHEDULED)
    logged = curves(result.folder)
    for step, rate in logged["Policy/Learning Rate"]:
        assert rate == pytest.approx(2e-4 + 4e-4 * (1 + math.cos(math.pi * step / 2048)), abs=3e-5)
    for step, beta in logged["Policy/Beta"]:
        assert beta == pytest.approx(np.interp(step, [0, 512, 1024], [0.01, 0.03, 0]), abs=2e-3)
    assert values(result, "Schedule/curriculum.parameters.level") == pytest.approx(range(2, 10))
    played = values(result, "Played")
    assert played == sorted(played) and played[0] < 2 and played[-1] > 8
    assert result.eval_return == 0  # Only levels up to 5 pay, and the evaluation plays the last.


def test_a_scheduled_parameters_task_is_that_of_its_last_value():
    def task(more):
        return Task.of(settings(f"{toy('Graded')} {more}").plain())

    key = "curriculum.parameters.level"
    assert (
        task(f"{key}=1 schedules.{key}.points=[[5,2],[9,7]]")
        == task(f"{key}=7")
        != task(f"{key}=1")
    )


def test_a_scheduled_run_resumes_exactly():
    whole, halves = train(SCHEDULED).folder, stopped_and_resumed(SCHEDULED, 900)
    assert torch.equal(weights(whole), weights(halves))
    assert untimed(whole)["Played"] == untimed(halves)["Played"]


def test_steering_moves_a_schedules_start():
    steer = SteerAt(300, "algo.learning_rate=2e-4")
    result = pipeline.train(*(QUIET + SCHEDULED).split(), callbacks=[steer])
    assert values(result, "Policy/Learning Rate")[1:] == pytest.approx([2e-4] * 7)


class ScaledSettings(SACSettings):
    boost: Steerable[float] = 1.0


class Scaled(SAC):
    seen = set()

    def __init__(self, settings: ScaledSettings, *parts):
        super().__init__(settings, *parts)

    def learn(self):
        self.seen.add(self.settings.boost)
        return super().learn()


def test_a_users_steerable_number_has_a_schedule_and_the_step_is_not_traced_again():
    line = f"{toy('Aim')} algo=sac algo._target_={__name__}.Scaled algo.boost=1 schedules.algo.boost.linear=3 algo.buffer_init_steps=128 algo.steps_per_update=4 max_steps=800"

    class Watch(pipeline.Callback):
        def on_end(self, training, error):
            traced = learner_of(training.trainer).traced
            assert traced.changes == 0 and max(each.runs for each in traced._sessions.values()) > 50

    pipeline.train(*(QUIET + line).split(), callbacks=[Watch()])
    assert min(Scaled.seen) == 1 and max(Scaled.seen) > 2.9


def test_the_examples_schedules_run():
    line = f"{QUIET} preset=annealed {SMALL} max_steps=600 evaluation.final_episodes=0"
    folder = stage(line, str(ROOT / "examples" / "conf"))["folder"]
    assert values(Path(folder), "Environment/Parameter/size")[-1] == 9


@pytest.mark.parametrize("budget", ["max_steps=1000", "algo.max_steps=1000"])
def test_a_schedules_points_are_steps_of_the_learners_own_budget(budget):
    line = f"{toy('Echo')} algo=ppo {budget} algo.beta=0 schedules.algo.beta.points=[[1000,0.1]]"
    assert settings(line).as_scheduled(0.5).algo.beta == pytest.approx(0.05)


def test_an_imported_optimiser_is_left_out_where_the_loss_has_parameters():
    def is_loaded(more):
        learner = learner_of(trainer(f"{toy('Recall')} algo=ppo {SMALL} {more}"))
        moment = {part: net.state_dict() for part, net in learner.networks().items()}
        return _load_adam(learner, {"moments": [moment, moment], "steps": 1})

    assert is_loaded("") and not is_loaded(AUXILIARY)


class Untrained(PPOLoss):
    def __init__(self, *parts):
        super().__init__(*parts)
        self.weight = torch.nn.Parameter(torch.ones(()))


def test_a_parameter_that_nothing_trains_and_a_misspelt_hook_are_named(said):
    trainer(f"{toy('Echo')} algo.loss={__name__}.Untrained")
    assert "Nothing trains Untrained.weight" in said.text
    with pytest.raises(PipelineError, match="Did you mean on_metrics"):
        type("Typo", (pipeline.Callback,), {"on_metric": print})
